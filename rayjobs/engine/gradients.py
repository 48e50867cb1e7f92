"""One step's gradient: each worker runs its lanes, and the workers add up."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.engine.device import autocast
from rayjobs.engine.group import Group
from rayjobs.engine.guards import refuse_mean
from rayjobs.errors import UserError
from rayjobs.seeding import seed_torch
from rayjobs.task import Lane, Task


@dataclass
class Work:
    """A lane with its batch built."""

    number: int
    lane: Lane[Any]
    batch: Any
    count: float
    seed: int


Entry = tuple[int, str, Tensor | float, float]
"""A lane's number, a metric's name, and what to add to its total and its count."""


class Gradients:
    def __init__(self, task: Task[Any, Any], model: nn.Module, group: Group, lanes: int, dtype: torch.dtype) -> None:
        self.task = task
        self.model = model
        self.group = group
        self.lanes = lanes
        self.dtype = dtype
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=dtype == torch.float16)
        self.scaler.scale(torch.zeros((), device=group.device))  # sets it up, also on a worker with empty lanes
        self._all = list(model.parameters())
        saved = model.state_dict().keys()
        self._buffers = [name for name, _ in model.named_buffers() if name in saved] if lanes > 1 else []
        # Made now: running out of memory just before an exchange would leave the other workers waiting in it.
        trained = [each for each in self._all if each.requires_grad]
        size = sum(each.numel() for each in trained) if group.size > 1 else 0
        self._flat = torch.empty(size, dtype=torch.promote_types(trained[0].dtype, torch.float32), device=group.device)

    def compute(
        self, works: Sequence[Work], lanes: Counter[str], parameters: list[nn.Parameter], pause: Callable[[], bool]
    ) -> tuple[list[Entry], bool]:
        """Leave the step's gradient in `parameters`. Returns this worker's losses, and whether any asks to pause.

        A source's loss is its sum over its count in all lanes, weighted by its share of the step's `lanes`.
        """
        counts: Counter[str] = Counter()
        for theirs in self.group.share([(work.lane.source.name, work.count) for work in works]):
            for source, count in theirs:
                counts[source] += count
        for parameter in self._all:
            parameter.grad = None
        entries: list[Entry] = []
        before = kept = self._copy_buffers()
        for work in works:
            source = work.lane.source.name
            weight = lanes[source] / self.lanes / counts[source]
            loss = self._loss(work)
            if loss.requires_grad:
                self.scaler.scale(loss * weight).backward(inputs=parameters)
            loss = loss.detach()
            entries += [
                (work.number, "loss", loss.double() * weight, work.count * weight),
                (work.number, f"loss/{source}", loss, work.count),
            ]
            entries += [(work.number, name, *logged) for name, logged in work.lane.logged.items()]
            if work.number == 0:
                kept = self._copy_buffers()
            self._set_buffers(before)
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        messages = self.group.share((bytes(each.grad is not None for each in parameters), pause()))
        if self.group.size > 1:
            used = map(any, zip(*(flags for flags, _ in messages), strict=True))
            self._add([each for each, anywhere in zip(parameters, used, strict=True) if anywhere])
            for buffer in kept:
                self.group.broadcast(buffer)
        self._set_buffers(kept)
        return entries, any(asked for _, asked in messages)

    def _loss(self, work: Work) -> Tensor:
        seed_torch(work.seed, self.group.device)
        with autocast(self.group.device, self.dtype):
            loss = self.task.loss(self.model, work.batch, work.lane)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError(f"{type(self.task).__name__}.loss must return one number as a tensor: the batch's sum.")
        refuse_mean(self.task, loss, work.count)
        return loss

    def _add(self, parameters: list[nn.Parameter]) -> None:
        """Sum the gradients in one exchange. Only used parameters take part, so an idle one keeps no gradient."""
        if not parameters:
            return
        sizes = [each.numel() for each in parameters]
        flat = self._flat[: sum(sizes)]
        views = [part.view(each.shape) for part, each in zip(flat.split(sizes), parameters, strict=True)]
        for view, each in zip(views, parameters, strict=True):
            view.zero_() if each.grad is None else view.copy_(each.grad)
        self.group.add(flat)
        for view, each in zip(views, parameters, strict=True):
            # Fused optimisers need a gradient laid out like its parameter.
            alike = each.is_contiguous() and each.dtype == flat.dtype
            each.grad = view if alike else torch.empty_like(each).copy_(view)

    def _copy_buffers(self) -> list[Tensor]:
        """Every lane starts from the same buffers, and lane 0's changes are the ones kept."""
        return [self.model.get_buffer(name).detach().clone() for name in self._buffers]

    @torch.no_grad()
    def _set_buffers(self, values: list[Tensor]) -> None:
        for name, value in zip(self._buffers, values, strict=True):
            self.model.get_buffer(name).copy_(value)
