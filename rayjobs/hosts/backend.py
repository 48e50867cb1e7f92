"""The backend that a gang's `TorchTrainer` is given. Ray's controller imports this, so it must not import torch."""

from ray.train.backend import Backend, BackendConfig


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs to use the links between them


class OwnRendezvous(BackendConfig):
    """Leaves the process group to `serving`. The rendezvous of Ray's `TorchConfig` listens on every interface."""

    backend = "own"

    @property
    def backend_cls(self) -> type:
        return _SharedDevices
