"""Everything that needs `transformers`, which is optional and slow to import."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.errors import UserError
from rayjobs.models.layers.hub import loading
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.tokens import MARKERS, Tokens


def describe(name: str) -> dict[str, Any]:
    """All of a backbone but its weights, so that a saved run loads without it."""
    with loading("task.backbone", name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"it is a {config.model_type} model, and not an encoder such as BERT")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # With no tokeniser files, the library makes up one that holds only the markers.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer.json or vocab.txt")
    saved = json.loads(config.to_json_string()) | {"dtype": "float32"}
    saved.pop("transformers_version", None)  # an upgrade does not make it another backbone
    return {
        "config": saved,
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "markers": {key: token for key, token in tokenizer.special_tokens_map.items() if key in MARKERS},
        "positions": min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 30)),
    }


def load_weights(network: Network, name: str) -> None:
    """Copy in the backbone, and each head that the checkpoint has. A classifier must have the same classes."""
    for head, output in network.outputs.items():
        with loading("task.backbone", name) as transformers:
            auto = getattr(transformers, f"AutoModelFor{output.task}")
            theirs, report = auto.from_pretrained(name, output_loading_info=True, trust_remote_code=False)
        missing, inside = set(report["missing_keys"]), theirs.base_model_prefix + "."
        if lacking := sorted(key for key in missing if key.startswith(inside) and ".pooler." not in key):
            raise UserError(f"task.backbone: the weights of '{name}' lack {lacking[0]} and {len(lacking) - 1} more.")
        labels = [label for _, label in sorted(theirs.config.id2label.items())]
        fits, saved = not output.classes or labels == list(output.classes), theirs.state_dict()
        for key, weight in network.as_transformers(head)[1].items():
            if key not in missing and (fits or key.startswith(inside)):
                weight.copy_(saved[key])


def _build(auto: str, config: dict[str, Any]) -> Any:
    with loading("task.backbone", config["model_type"]) as transformers:
        # The config may be someone else's, and an `attn_implementation` can name a kernel to download.
        built = transformers.AutoConfig.for_model(
            **{key: config[key] for key in config if "_implementation" not in key}
        )
        return getattr(transformers, auto).from_config(built, trust_remote_code=False)


class AnyEncoder(Network):
    """The library's own model for each head, all around one backbone."""

    def __init__(self, config: dict[str, Any], outputs: Mapping[str, Output]) -> None:
        super().__init__(config, outputs)
        self.backbone = _build("AutoModel", config)
        self.heads = nn.ModuleDict()
        self.exported: dict[str, list[str]] = {}
        takes_segments = "token_type_ids" in inspect.signature(self.backbone.forward).parameters
        self.segmented = takes_segments and config.get("type_vocab_size", 0) > 1
        for name, output in outputs.items():
            model = _build(f"AutoModelFor{output.task}", config | output.config())
            repeats = set(dict(model.named_parameters(remove_duplicate=False))) - set(dict(model.named_parameters()))
            self.exported[name] = [key for key in model.state_dict() if key not in repeats]
            self.heads[name] = self._around_backbone(model)

    def _around_backbone(self, model: Any) -> nn.Module:
        own = model.base_model.get_input_embeddings().weight
        delattr(model, model.base_model_prefix)
        # Not registered as a submodule, or a checkpoint would list the backbone once per head.
        model.__dict__[model.base_model_prefix] = self.backbone
        for module in model.modules():
            if getattr(module, "weight", None) is own:
                module.weight = self.backbone.get_input_embeddings().weight
        return model

    def forward(self, tokens: Tokens, head: str, selected: Tensor | None = None) -> Tensor:
        layout = tokens.layout
        inputs = {"input_ids": layout.pad(tokens.ids)}
        if layout.mask is not None:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(~layout.mask, self.config.get("pad_token_id") or 0)
            inputs["attention_mask"] = layout.mask.long()
        if self.segmented:
            inputs["token_type_ids"] = layout.pad(tokens.segments)
        if selected is None:
            result = self.heads[head](**inputs)
            return result.logits if "logits" in result else torch.stack([result.start_logits, result.end_logits], 2)

        def select(_module: nn.Module, _inputs: Any, result: Any) -> None:
            """Keeps the projection to the vocabulary to the tokens that are scored."""
            result.last_hidden_state = layout.pack(result.last_hidden_state).index_select(0, selected)[None]

        with self.backbone.register_forward_hook(select):
            return self.heads[head](**inputs).logits[0]

    def as_transformers(self, head: str) -> tuple[str, dict[str, Tensor]]:
        model = self.heads[head]
        weights = self.backbone.state_dict(prefix=f"{model.base_model_prefix}.") | model.state_dict()
        return type(model).__name__, {key: weights[key] for key in self.exported[head]}
