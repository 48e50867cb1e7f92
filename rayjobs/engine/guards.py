"""Mistakes in a task that would otherwise train on, to a wrong result."""

from collections.abc import Iterable
from difflib import get_close_matches
from inspect import isfunction, unwrap
from types import CodeType
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from rayjobs.errors import UserError, suggest
from rayjobs.task import Task

_MEAN = 1
"""How torch's loss functions record `reduction="mean"`."""
_built: WeakSet[nn.Module] = WeakSet()


def new_model(task: Task[Any, Any]) -> nn.Module:
    """A network that was made before would carry one run's weights into the next."""
    model, name = task.build_model(), type(task).__name__
    if not isinstance(model, nn.Module):
        raise UserError(f"{name}.build_model must return an nn.Module, not {type(model).__name__}.")
    if model in _built:
        raise UserError(f"{name}.build_model returned a network that is in use. Make a new one, or a copy.deepcopy.")
    _built.add(model)
    return model


def refuse_misspelt(task: Task[Any, Any]) -> None:
    """A method that nothing calls, named nearly like one that the task leaves at its default, was meant for that."""
    ours = [each for each in type(task).__mro__ if each.__module__.startswith("rayjobs.")]
    theirs = [each for each in type(task).__mro__ if each not in ours]
    own = {name: value for each in theirs for name, value in vars(each).items() if isfunction(value)}
    known = {name for each in ours for name in vars(each) if not name.startswith("_")}
    called = {name for method in own.values() for name in _names_in(unwrap(method).__code__)}
    for name in sorted(own.keys() - known - called):
        if not name.startswith("_") and (meant := get_close_matches(name, known - own.keys(), 1, cutoff=0.85)):
            code = unwrap(own[name]).__code__
            raise UserError(
                f"{code.co_filename}:{code.co_firstlineno}: nothing calls '{name}'. Did you mean '{meant[0]}'? "
                "If not, start its name with _."
            )


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def refuse_mean(task: Task[Any, Any], loss: Tensor, count: float) -> None:
    last = loss.grad_fn
    averaged = last and (last.name() == "MeanBackward0" or getattr(last, "_saved_reduction", None) == _MEAN)
    if averaged and count != 1:
        raise UserError(
            f"{type(task).__name__}.loss returns a mean, which would be divided by the batch's size again. "
            'Return a sum: use reduction="sum", or .sum() for .mean().'
        )


class Knobs(dict[str, float]):
    """The curriculum's values, where a misspelt name does not pass for a knob that the config leaves alone."""

    def __init__(self, values: dict[str, float], names: Iterable[str]) -> None:
        super().__init__(values)
        self.names = names

    def _check(self, name: str) -> None:
        if name not in self.names:
            raise UserError(f"the task reads lane.knobs['{name}'], not one of its `knobs`. {suggest(name, self.names)}")

    def get(self, name: str, default: Any = None) -> Any:
        self._check(name)
        return super().get(name, default)

    def __missing__(self, name: str) -> float:
        self._check(name)
        raise UserError(f"the task needs its knob '{name}'. Set curriculum.{name}, or read it with lane.knobs.get.")
