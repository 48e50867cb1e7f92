"""A gang: a long-lived `TorchTrainer` whose workers take job after job."""

import contextlib
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle

from rayjobs.config.schema import Resources
from rayjobs.hosts.mailbox import Mailbox
from rayjobs.job import Instruction, Job, Report

RESIZE_SECONDS = 15
QUIT_SECONDS = 20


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
    from rayjobs.hosts.serving import serve

    serve(settings["mailbox"], use_gpu=settings["use_gpu"])


class Gang:
    def __init__(self, resources: Resources) -> None:
        from ray.train import FailureConfig, RunConfig, ScalingConfig

        from rayjobs.hosts.backend import OwnRendezvous
        from rayjobs.hosts.trainer import DriverOwnedTrainer

        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.line = Line(ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote())
        self.resources = resources
        self._scratch = tempfile.TemporaryDirectory(prefix="rayjobs-", ignore_cleanup_errors=True)
        scaling = ScalingConfig(
            num_workers=resources.workers,
            use_gpu=bool(resources.gpus),
            resources_per_worker={"CPU": resources.cpus} | ({"GPU": resources.gpus} if resources.gpus else {}),
            accelerator_type=resources.accelerator_type,
            elastic_resize_monitor_interval_s=RESIZE_SECONDS,
        )
        # Workers report a task's errors and do not raise them, so all that Ray retries is lost workers.
        # Nothing of ours goes to Ray's storage.
        run = RunConfig(
            name=f"rayjobs-{uuid.uuid4().hex[:8]}",
            storage_path=self._scratch.name,
            failure_config=FailureConfig(max_failures=resources.restarts),
        )
        settings = {"mailbox": self.line.mailbox, "use_gpu": bool(resources.gpus)}
        trainer = DriverOwnedTrainer(
            _serve, train_loop_config=settings, torch_config=OwnRendezvous(), scaling_config=scaling, run_config=run
        )
        # In a thread, where `fit` also leaves SIGINT alone.
        self._thread = threading.Thread(target=self._fit, args=(trainer,), daemon=True)
        self._thread.start()

    def _fit(self, trainer: Any) -> None:
        try:
            trainer.fit()
        except Exception as error:
            last = str(error).strip().splitlines()[-1]
            with contextlib.suppress(Exception):  # Ray may be shutting down
                self.line.mailbox.end.remote(
                    f"the workers were lost more than resources.restarts={self.resources.restarts} times. The last cause: {last}"
                )

    def serving(self) -> bool:
        return bool(ray.get(self.line.mailbox.started.remote()))

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def dismiss(self) -> None:
        self.line.mailbox.end.remote("the gang has ended")

    def close(self, *, wait: bool) -> None:
        """Let the workers go. Those that have not started yet end with the driver."""
        if wait and self.serving():
            self.dismiss()
            self._thread.join(QUIT_SECONDS)
        self._scratch.cleanup()
