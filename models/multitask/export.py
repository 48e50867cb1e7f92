"""Folders that `transformers` loads. Writing one does not need that library."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from rayjobs.models.multitask.network import Network


def export_head(network: Network, head: str, state: dict[str, Any], folder: Path) -> None:
    """Write the backbone with one head, and the tokeniser."""
    folder.mkdir(parents=True, exist_ok=True)
    architecture, weights = network.as_transformers(head)
    copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    segments = ["token_type_ids"] if network.config.get("type_vocab_size", 0) > 1 else []
    tokenizer = state["markers"] | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": state["positions"],
        "model_input_names": ["input_ids", *segments, "attention_mask"],
    }
    config = network.config | network.outputs[head].config() | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer, indent=1))
    (folder / "tokenizer.json").write_text(state["tokenizer"], encoding="utf-8")
