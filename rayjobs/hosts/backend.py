"""What a gang's `TorchTrainer` hands to Ray's controller. That process imports this, so it must not import torch."""

from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client as requests


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs to use the links between them


class OwnRendezvous(BackendConfig):
    """Leaves the process group to `serving`. The rendezvous of Ray's `TorchConfig` listens on every interface."""

    backend = "own"

    @property
    def backend_cls(self) -> type:
        return _SharedDevices


class Introduce(ControllerCallback):
    """Gives the mailbox the controller's handle: the only way to end a `fit` whose workers never came."""

    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        # A killed driver's request for nodes would otherwise keep them running for three more minutes.
        requests.AUTOSCALING_REQUESTS_INTERVAL_S, requests.AUTOSCALING_REQUESTS_EXPIRE_TIME_S = 5, 25
        self.mailbox.introduce.remote(ray.get_runtime_context().current_actor)
