"""The workers of one run, and how they talk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rayjobs.job import Blame


class WorkerLost(Exception):
    """Another worker is gone, so the group is of no more use."""


@dataclass(frozen=True)
class Failure:
    """An error, in a form that travels between processes."""

    message: str
    blame: Blame


class PeerFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(str(error)) from error


class Group:
    """A worker that fails must `share` its `Failure`, which raises in every other worker's next `share`. So that the
    two always meet, `add` and `broadcast` may only follow a `share`, with no task code in between."""

    def __init__(self, device: torch.device, *, distributed: bool = False) -> None:
        self.device = device
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        # Small messages go by gloo, so that they never make the host wait for a GPU.
        self._messages = dist.new_group(backend="gloo") if self.size > 1 and device.type != "cpu" else None

    def lanes(self, total: int) -> range:
        """This worker's lanes. Lane 0 is always rank 0's."""
        return range(-(-self.rank * total // self.size), -(-(self.rank + 1) * total // self.size))

    def share(self, message: Any) -> list[Any]:
        """Every worker's message, by rank."""
        if self.size == 1:
            return [message]
        messages: list[Any] = [None] * self.size
        with _talking():
            dist.all_gather_object(messages, message, self._messages)
        failures = [each for each in messages if isinstance(each, Failure)]
        if failures and not isinstance(message, Failure):
            raise PeerFailed(failures[0])
        return messages

    def add(self, tensor: Tensor) -> None:
        with _talking():
            dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        with _talking():
            dist.broadcast(tensor, 0)
