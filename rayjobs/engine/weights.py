"""A model's weights as safetensors, with tied tensors stored once."""

import json
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from rayjobs.errors import UserError, suggest


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    first: dict[tuple[object, ...], str] = {}
    aliases, own = {}, {}
    for name, tensor in tensors.items():
        original = first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
        if original != name and tensor.numel():
            aliases[name] = original
        else:
            # A view, such as a cuDNN layer's weights, would be refused for sharing its storage.
            whole = tensor.untyped_storage().nbytes() == tensor.nbytes
            own[name] = tensor.detach().to("cpu", copy=not whole).contiguous()
    return safetensors.torch.save(own, {"aliases": json.dumps(aliases)})


def deserialise(content: bytes) -> dict[str, Tensor]:
    tensors = safetensors.torch.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    aliases = json.loads(header.get("__metadata__", {}).get("aliases", "{}"))
    return tensors | {alias: tensors[original] for alias, original in aliases.items()}


@torch.no_grad()
def load_part(model: nn.Module, tensors: Mapping[str, Tensor], part: str | None, origin: str) -> None:
    """Load all of a model, or one submodule. Every tensor of it must be there, in the same shape."""
    wanted = model.state_dict()
    if part not in (None, "all"):
        wanted = {name: tensor for name, tensor in wanted.items() if f"{name}.".startswith(f"{part}.")}
        if not wanted:
            parts = [name for name, _ in model.named_children()]
            raise UserError(f"init_from.part: the model has no part '{part}'. {suggest(str(part), parts)}")
    faults = [
        f"{name} is missing"
        if name not in tensors
        else f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name not in tensors or tensors[name].shape != tensor.shape
    ]
    if part in (None, "all") or faults == []:
        faults += [
            f"{name} has no place in it"
            for name in tensors
            if name not in wanted and (part in (None, "all") or name.startswith(f"{part}."))
        ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(
            f"the weights of {origin} do not fit this model: {'; '.join(faults[:3])}{more}. "
            "Match its settings, or load less with init_from.part."
        )
    model.load_state_dict({name: tensors[name] for name in wanted}, strict=False)
