"""The `TorchTrainer` behind a gang."""

import uuid
from collections.abc import Callable
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from rayjobs.config.schema import Resources
from rayjobs.hosts.backend import Introduce, OwnRendezvous

RESIZE_SECONDS = 15


class _DriverOwnedTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Ray frees a driver's placement groups by itself. The cleaner is a detached actor that asks the dashboard
        # about its trainer: without a dashboard it holds up every exit, and outlives a killed driver for ever.
        # The datasets' manager is one more process to wait for, and workers fetch their own blocks.
        unwanted = "PlacementGroupCleanerCallback", "DatasetsCallback"
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unwanted]


def make_trainer(serve: Callable[[dict[str, Any]], None], mailbox: Any, resources: Resources, scratch: str) -> Any:
    scaling = ScalingConfig(
        num_workers=resources.workers,
        use_gpu=bool(resources.gpus),
        resources_per_worker={"CPU": resources.cpus} | ({"GPU": resources.gpus} if resources.gpus else {}),
        accelerator_type=resources.accelerator_type,
        elastic_resize_monitor_interval_s=RESIZE_SECONDS,
    )
    run = RunConfig(
        name=f"rayjobs-{uuid.uuid4().hex[:8]}",
        storage_path=scratch,  # nothing of ours goes there
        # Workers report a task's errors and do not raise them, so all that Ray retries is lost workers. We do the
        # counting, since Ray can spend many tries on one dead node before it notices the death.
        failure_config=FailureConfig(max_failures=-1),
        callbacks=[Introduce(mailbox)],
    )
    settings = {"mailbox": mailbox, "use_gpu": bool(resources.gpus)}
    return _DriverOwnedTrainer(
        serve, train_loop_config=settings, torch_config=OwnRendezvous(), scaling_config=scaling, run_config=run
    )
