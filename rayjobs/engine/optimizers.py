"""The optimisers of one turn: made from the config, stepped, saved and loaded as plain tensors."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.config.schema import OptimizerSettings
from rayjobs.errors import UserError, suggest

_CLASSES = {
    name.lower(): each
    for name, each in vars(torch.optim).items()
    if isinstance(each, type) and issubclass(each, torch.optim.Optimizer) and each is not torch.optim.Optimizer
}


def optimizer_class(settings: OptimizerSettings) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class that the settings name, and its arguments."""
    name = settings.type.lower()
    if name not in _CLASSES:
        raise UserError(f"optimizer.type: torch.optim has no '{settings.type}'. {suggest(name, _CLASSES)}")
    named = settings.model_dump(
        include={"lr", "weight_decay", "betas", "eps", "momentum", "nesterov"}, exclude_none=True
    )
    accepted = set(inspect.signature(_CLASSES[name]).parameters) - {"params"}
    for key in named | settings.options:
        if key not in accepted:
            raise UserError(f"optimizer: {name} takes no '{key}'. {suggest(key, accepted)}")
    return _CLASSES[name], named | settings.options


def _fusable(kind: type, arguments: dict[str, Any], device: torch.device) -> bool:
    if kind is torch.optim.SGD:
        return not arguments.get("momentum")  # its fused form fails when an idle parameter has no momentum yet
    return kind in (torch.optim.Adam, torch.optim.AdamW) or (kind is torch.optim.Adagrad and device.type == "cpu")


class Updater:
    def __init__(self, settings: OptimizerSettings, parameters: Iterable[nn.Parameter], device: torch.device) -> None:
        self.parameters = [each for each in dict.fromkeys(parameters) if each.requires_grad]
        if not self.parameters:
            raise UserError("the model has no parameter to train.")
        kind, arguments = optimizer_class(settings)
        if _fusable(kind, arguments, device) and "foreach" not in arguments:
            arguments.setdefault("fused", True)
        matrices = [each for each in self.parameters if each.ndim > 1]
        groups: list[dict[str, Any]] = [{"params": self.parameters}]
        if settings.decay == "matrices":
            groups = [
                {"params": matrices},
                {"params": [each for each in self.parameters if each.ndim <= 1], "weight_decay": 0},
            ]
        self.optimizers: list[torch.optim.Optimizer] = []
        if kind is torch.optim.Muon:  # it takes only 2-D weights, and torch's advice is AdamW for the rest
            groups = [{"params": [each for each in matrices if each.ndim == 2]}]
            if rest := [each for each in self.parameters if each.ndim != 2]:
                self.optimizers.append(torch.optim.AdamW(rest, settings.lr, weight_decay=0, fused=True))
        try:
            self.optimizers.append(kind([group for group in groups if group["params"]], **arguments))
        except (ValueError, TypeError) as error:
            raise UserError(f"optimizer: {error}") from None

    def step(self, lr: float, clip: float | None, scaler: torch.amp.GradScaler, again: Callable[[], float]) -> None:
        """Clip and apply the gradients. `again` recomputes them and the loss, which only L-BFGS asks for."""
        active = [
            each
            for each in self.optimizers
            if any(p.grad is not None for group in each.param_groups for p in group["params"])
        ]
        for optimizer in active:
            scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = lr
        if clip:
            nn.utils.clip_grad_norm_(self.parameters, clip, foreach=True)
        for optimizer in active:
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(again)
                continue
            if isinstance(optimizer, torch.optim.SparseAdam):
                for each in self.parameters:
                    each.grad = None if each.grad is None else each.grad.to_sparse(1)
            scaler.step(optimizer)
        if active:
            scaler.update()

    def state(self) -> list[Any]:
        return [{str(index): own for index, own in each.state_dict()["state"].items()} for each in self.optimizers]

    def load(self, state: list[Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state, strict=True):
            optimizer.load_state_dict(
                optimizer.state_dict() | {"state": {int(index): own for index, own in saved.items()}}
            )
            for parameter, own in optimizer.state.items():
                # Fused optimisers pair state with its parameter by memory order, which saving does not keep.
                alike = [key for key, each in own.items() if getattr(each, "shape", None) == parameter.shape]
                if not parameter.is_contiguous():
                    own.update({key: torch.empty_like(parameter).copy_(own[key]) for key in alike})


def split_tensors(tree: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Nested state as JSON data, with its tensors moved into `tensors`, so that nothing is pickled."""
    if isinstance(tree, Tensor):
        tensors[name] = tree
        return {"$tensor": name}
    if isinstance(tree, dict):
        return {key: split_tensors(each, f"{name}/{key}", tensors) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return [split_tensors(each, f"{name}/{index}", tensors) for index, each in enumerate(tree)]
    return tree


def join_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(tree, dict):
        return (
            tensors[tree["$tensor"]]
            if "$tensor" in tree
            else {key: join_tensors(each, tensors) for key, each in tree.items()}
        )
    return [join_tensors(each, tensors) for each in tree] if isinstance(tree, list) else tree
