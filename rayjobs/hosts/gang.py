"""A gang: a long-lived `TorchTrainer` whose workers take job after job."""

import contextlib
import logging
import pickle
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle

from rayjobs.config.schema import Resources
from rayjobs.hosts.importing import importing_for_good
from rayjobs.hosts.mailbox import Mailbox
from rayjobs.job import Instruction, Job, Report


class Line:
    """A way to ask a gang for work. It can be sent to another process."""

    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def ask(self, job: bytes, instruction: Instruction, give_up: Callable[[], bool] = lambda: False) -> Report:
        """`give_up` is called while the reply is awaited."""
        asked = self.mailbox.ask.remote(job, pickle.dumps(instruction))
        while not ray.wait([asked], timeout=0.25)[0]:
            if give_up():
                return Report("running")
        reply = ray.get(asked)
        return Report("failed", error=reply) if isinstance(reply, str) else pickle.loads(reply)


def packed(job: Job) -> bytes:
    """By cloudpickle, which carries a task class that only the driver has."""
    return bytes(ray.cloudpickle.dumps(job))


def _serve(settings: dict[str, Any]) -> None:
    with importing_for_good():
        from rayjobs.hosts.serving import serve

    serve(settings["mailbox"], use_gpu=settings["use_gpu"])


class Gang:
    def __init__(self, resources: Resources) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.mailbox = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote(resources.restarts)
        self.line = Line(self.mailbox)
        self._closing = False
        # In a thread, where `fit` also leaves SIGINT alone.
        self._thread = threading.Thread(target=self._fit, args=(resources,), daemon=True)
        self._thread.start()

    def _fit(self, resources: Resources) -> None:
        from rayjobs.hosts.trainer import make_trainer

        # Ray Train gives up for good on some losses, such as a node that dies while its worker is starting.
        for _ in range(resources.restarts + 1):
            try:
                with tempfile.TemporaryDirectory(prefix="rayjobs-", ignore_cleanup_errors=True) as scratch:
                    make_trainer(_serve, self.mailbox, resources, scratch).fit()
                return
            except Exception as error:
                if self._closing:
                    return
                logging.getLogger("ray.train").warning("the trainer ended", exc_info=True)
                cause = str(error).strip().rpartition("\n")[2]
        self.mailbox.end.remote(f"Ray Train could not keep its workers: {cause}")

    def serving(self) -> bool:
        return bool(ray.get(self.mailbox.serving.remote()))

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def save(self, job: bytes) -> None:
        """Checkpoint the job under way, if the gang has workers."""
        if self.serving():
            self.line.ask(job, Instruction(0), lambda: not self.serving())

    def dismiss(self) -> None:
        """Let the workers go once they have finished what they are doing."""
        self.mailbox.end.remote("the gang has ended")

    def close(self, *, patient: bool) -> None:
        """End the trainer. Its thread must end before Ray does, or Ray exits the whole process with status 1.

        A controller that is waiting for nodes does not listen. Killing it is quick, but leaves its request in place
        until the driver disconnects, so a driver that stays connected must be `patient`.
        """
        self._closing = True
        while self.alive:
            with contextlib.suppress(ray.exceptions.RayError):
                controller = ray.get(self.mailbox.controller.remote(), timeout=1)
                ray.wait([controller.abort.remote()], timeout=90 if patient else 2)
                ray.kill(controller)
            self._thread.join(1)
        ray.kill(self.mailbox)
