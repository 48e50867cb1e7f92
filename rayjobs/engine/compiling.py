"""`train.compile`: torch.compile on the parts of a model that repeat."""

from collections.abc import Iterator

import torch
from torch import nn


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that hold one kind of composite module."""
    if (
        isinstance(module, nn.ModuleList)
        and len(set(map(type, module))) == 1
        and any(True for _ in module[0].children())
    ):
        yield from module
    else:
        for child in module.children():
            yield from _blocks(child)


def compile_in_place(model: nn.Module, device: torch.device) -> None:
    """Alike blocks share one graph, so compiling costs as much as for one. Weights keep their names."""
    torch.compiler.reset()  # earlier trials' graphs would count against the limit past which torch stops compiling
    for block in list(_blocks(model)) or [model]:
        # By default the first shape gets kernels of its own, and a resumed run would have another first shape.
        block.compile(dynamic=True if device.type == "cpu" else None)
