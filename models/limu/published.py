"""Loading weights that have the tensor names of the authors' implementation."""

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from rayjobs import storage
from rayjobs.errors import UserError

MODULES = {
    "transformer.embed.lin": "encoder.embed",
    "transformer.embed.pos_embed": "encoder.positions",
    "transformer.embed.norm": "encoder.embed_norm",
    "transformer.attn.proj_q": "encoder.query",
    "transformer.attn.proj_k": "encoder.key",
    "transformer.attn.proj_v": "encoder.value",
    "transformer.proj": "encoder.mix",
    "transformer.norm1": "encoder.mix_norm",
    "transformer.pwff.fc1": "encoder.expand",
    "transformer.pwff.fc2": "encoder.contract",
    "transformer.norm2": "encoder.output_norm",
    "linear": "head.0",
    "norm": "head.2",
    "decoder": "head.3",
    "gru0": "classifier.wide",
    "gru1": "classifier.narrow",
    "lin0": "classifier.output",
}
LEAVES = {"gamma": "weight", "beta": "bias"}


def _renamed(file: str) -> dict[str, Tensor]:
    try:
        tensors = load(storage.read(file))
    except (OSError, SafetensorError) as error:
        raise UserError(f"task.weights: cannot read {file} as safetensors: {error}") from None
    renamed = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if module in MODULES:
            renamed[f"{MODULES[module]}.{LEAVES.get(leaf, leaf)}"] = tensor
        elif module != "fc":  # the original defines it and never uses it
            raise UserError(f"task.weights: {file} holds '{name}', which is no tensor of LIMU-BERT.")
    return renamed


def load_published(model: nn.Module, files: list[str]) -> set[str]:
    """Load each part of the model that the files hold, whole, and return those parts' names."""
    given = {name: tensor for file in files for name, tensor in _renamed(file).items()}
    loaded = set()
    for part, module in model.named_children():
        tensors = {name.removeprefix(f"{part}."): each for name, each in given.items() if name.startswith(f"{part}.")}
        if not tensors:
            continue
        if any(name.startswith("standardize.") for name in module.state_dict()):
            raise UserError("task.weights: the authors' classifier needs task.classifier.standardize=false.")
        try:
            module.load_state_dict(tensors)
        except RuntimeError as error:
            raise UserError(f"task.weights do not fit the {part}: {' '.join(str(error).split())}") from None
        loaded.add(part)
    # An encoder's file always comes with its reconstruction head, which a classifier has no use for.
    if unused := {name.partition(".")[0] for name in given} - loaded - {"head"}:
        raise UserError(f"task.weights hold the {' and '.join(sorted(unused))}, which this task.mode does not use.")
    return loaded
