"""The Transformer as the GPT-2 of `transformers`: exporting one, which does not need that library, and loading one."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rayjobs.data.vocabulary import load_tokenizer
from rayjobs.errors import UserError
from rayjobs.models.layers.hub import loading
from rayjobs.models.lm.settings import Settings
from rayjobs.models.lm.text import Codec
from rayjobs.models.lm.transformer import Transformer

BLOCK_PARTS = {
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.project",
    "attn.c_proj": "attention.output",
    "ln_2": "feed_forward_norm",
    "mlp.c_fc": "feed_forward.0",
    "mlp.c_proj": "feed_forward.3",
}
FORM = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
"""What no setting changes."""


def their_weights(model: Transformer) -> dict[str, Tensor]:
    """Views of our weights under GPT-2's names. Its linear layers are held transposed."""
    ours = model.decoder.state_dict()
    weights = {"wte.weight": model.output.detach()[: model.words], "wpe.weight": model.positions.weight.detach()}
    for kind in ("weight", "bias"):
        weights[f"ln_f.{kind}"] = ours[f"norm.{kind}"]
        for layer in range(len(model.decoder.blocks)):
            for theirs, part in BLOCK_PARTS.items():
                weights[f"h.{layer}.{theirs}.{kind}"] = ours[f"blocks.{layer}.{part}.{kind}"].t()
    return {f"transformer.{name}": weight for name, weight in weights.items()}


def export(model: Transformer, codec: Codec, folder: Path) -> None:
    weights = {name: weight.to("cpu", copy=True).contiguous() for name, weight in their_weights(model).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shape, tokenizer = model.decoder.shape, codec.as_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    markers = {"bos_token_id": codec.end, "eos_token_id": codec.end}
    files: dict[str, dict[str, Any]] = {
        "config.json": {
            **FORM,
            **markers,
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": model.words,
            "n_positions": model.positions.num_embeddings,
            "n_embd": shape.width,
            "n_layer": shape.layers,
            "n_head": shape.heads,
            "n_inner": shape.feed_forward,
            "embd_pdrop": model.dropout.p,
            "resid_pdrop": shape.dropout,
            "attn_pdrop": shape.attention_dropout,
        },
        "generation_config.json": {**markers, "pad_token_id": codec.end, "suppress_tokens": codec.banned or None},
        "tokenizer_config.json": {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token"), tokenizer.id_to_token(codec.end)),
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": model.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": codec.tokenizer is None,  # in a word vocabulary, text cannot spell a marker
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))


def check_pretrained(settings: Settings, codec: Codec) -> None:
    """Refuse a model that the settings do not describe, before its weights are fetched."""
    name = str(settings.pretrained)
    with loading("task.pretrained", name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key, value in FORM.items():
            if (found := getattr(config, key)) != value:
                raise ValueError(f"only GPT-2's form is supported, and its {key} is {found}, not {value}")
    sizes = {"width": config.n_embd, "layers": config.n_layer, "heads": config.n_head}
    remedies = [f"task.{key}={size}" for key, size in sizes.items() if getattr(settings, key) != size]
    if (settings.feed_forward or 4 * config.n_embd) != (inner := config.n_inner or 4 * config.n_embd):
        remedies.append(f"task.feed_forward={inner}")
    if settings.longest > config.n_positions:
        most = config.n_positions
        remedies.append(f"task.window={most}" if settings.window else f"task.max_length={most - 1}")
    if (settings.positions or 0) > config.n_positions:
        remedies.append(f"task.positions={config.n_positions}")
    if settings.tokenizer and load_tokenizer(settings.tokenizer).get_vocab() != load_tokenizer(name).get_vocab():
        remedies.append("task.tokenizer=null")
    if remedies:
        raise UserError(f"task.pretrained: to fit '{name}', set {' '.join(remedies)}")
    if codec.size > config.vocab_size:
        raise UserError(
            f"task.pretrained: '{name}' has {config.vocab_size:,} embeddings, and its tokeniser needs {codec.size:,} "
            "with an end marker. Choose another model."
        )


@torch.no_grad()
def load_weights(model: Transformer, name: str) -> None:
    with loading("task.pretrained", name) as transformers:
        theirs, report = transformers.GPT2LMHeadModel.from_pretrained(name, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"its weights lack {missing[0]}")
    saved = theirs.state_dict()
    for key, weight in their_weights(model).items():
        weight.copy_(saved[key][: len(weight)])  # it may have more positions, or spare embeddings
