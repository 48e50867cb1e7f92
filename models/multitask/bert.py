"""BERT on the shared layers: it computes nothing on padding outside attention, and needs no `transformers`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rayjobs.models.layers.blocks import Encoder, Shape
from rayjobs.models.layers.dropout import Dropout
from rayjobs.models.layers.output_loss import output_loss
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.settings import Scratch
from rayjobs.models.multitask.tokens import Tokens

# Our modules, by the names that `transformers` has for them.
EMBEDDINGS = {"word_embeddings": "words", "position_embeddings": "positions", "token_type_embeddings": "segments"}
BLOCK = {
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "feed_forward.0",
    "output.dense": "feed_forward.3",
    "output.LayerNorm": "feed_forward_norm",
}
HEADS = {
    "QuestionAnswering": {"qa_outputs": ""},
    "SequenceClassification": {"classifier": "1"},
    "MaskedLM": {
        "cls.predictions": "",
        "cls.predictions.transform.dense": "transform.0",
        "cls.predictions.transform.LayerNorm": "transform.2",
    },
}


def scratch_config(scratch: Scratch, vocabulary: int, positions: int, pad: int) -> dict[str, Any]:
    """The config of a new BERT, as `transformers` would write it."""
    return {
        "model_type": "bert",
        "vocab_size": vocabulary,
        "pad_token_id": pad,
        "max_position_embeddings": positions,
        "type_vocab_size": 2,
        "hidden_size": scratch.width,
        "num_hidden_layers": scratch.layers,
        "num_attention_heads": scratch.attention_heads,
        "intermediate_size": 4 * scratch.width,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    }


def is_plain_bert(config: dict[str, Any]) -> bool:
    usual = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    usual |= {"tie_word_embeddings": True, "type_vocab_size": 2}
    return config["model_type"] == "bert" and all(config.get(key, value) == value for key, value in usual.items())


class Backbone(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.words = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Embedding(config["max_position_embeddings"], width)
        self.segments = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps)
        self.dropout = Dropout(config["hidden_dropout_prob"])
        shape = Shape(
            width,
            config["num_attention_heads"],
            config["num_hidden_layers"],
            config["intermediate_size"],
            dropout=config["hidden_dropout_prob"],
            attention_dropout=config["attention_probs_dropout_prob"],
            norm="post",
            eps=eps,
            activation="gelu",
        )
        self.encoder = Encoder(shape)
        self.pooler = nn.Linear(width, width)

    def forward(self, tokens: Tokens, only: Tensor | None = None) -> Tensor:
        """[tokens, width], or [only, width]."""
        x = self.words(tokens.ids) + self.positions(tokens.layout.positions) + self.segments(tokens.segments)
        return self.encoder(self.dropout(self.norm(x)), tokens.layout, only=only)


class WordHead(nn.Module):
    """Its output weights are the backbone's word embeddings."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.transform = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, config["layer_norm_eps"])
        )
        self.bias = nn.Parameter(torch.zeros(config["vocab_size"]))


def _head(config: dict[str, Any], output: Output) -> nn.Module:
    if output.task == "MaskedLM":
        return WordHead(config)
    if output.task == "QuestionAnswering":
        return nn.Linear(config["hidden_size"], 2)
    rate = config.get("classifier_dropout")
    dropout = Dropout(config["hidden_dropout_prob"] if rate is None else rate)
    return nn.Sequential(dropout, nn.Linear(config["hidden_size"], len(output.classes)))


def _initialize(part: nn.Module, std: float) -> None:
    for module in part.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)


class Bert(Network):
    def __init__(self, config: dict[str, Any], outputs: Mapping[str, Output]) -> None:
        super().__init__(config, outputs)
        self.backbone = Backbone(config)
        self.heads = nn.ModuleDict({name: _head(config, output) for name, output in outputs.items()})
        _initialize(self, 0.02)
        # BERT's 0.02 suits its width of 768. In a narrow model, attention would stay uniform for hundreds of steps.
        _initialize(self.backbone.encoder, 0.02 * math.sqrt(768 / config["hidden_size"]))

    def _words(self, tokens: Tokens, head: str, selected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The input, weight and bias of the projection to the vocabulary."""
        module: Any = self.heads[head]
        return module.transform(self.backbone(tokens, selected)), self.backbone.words.weight, module.bias

    def forward(self, tokens: Tokens, head: str, selected: Tensor | None = None) -> Tensor:
        if selected is not None:
            return nn.functional.linear(*self._words(tokens, head, selected))
        if self.outputs[head].task == "QuestionAnswering":
            return tokens.layout.pad(self.heads[head](self.backbone(tokens)))
        return self.heads[head](self.backbone.pooler(self.backbone(tokens, tokens.layout.firsts())).tanh())

    def masked_loss(self, tokens: Tokens, head: str, selected: Tensor, targets: Tensor) -> Tensor:
        return output_loss(*self._words(tokens, head, selected), targets)

    def as_transformers(self, head: str) -> tuple[str, dict[str, Tensor]]:
        task, backbone = self.outputs[head].task, self.backbone
        modules = {f"bert.embeddings.{theirs}": backbone.get_submodule(ours) for theirs, ours in EMBEDDINGS.items()}
        modules["bert.embeddings.LayerNorm"] = backbone.norm
        modules |= {theirs: self.heads[head].get_submodule(ours) for theirs, ours in HEADS[task].items()}
        if task == "SequenceClassification":
            modules["bert.pooler.dense"] = backbone.pooler
        weights = {}
        for index, block in enumerate(backbone.encoder.blocks):
            layer = f"bert.encoder.layer.{index}"
            modules |= {f"{layer}.{theirs}": block.get_submodule(ours) for theirs, ours in BLOCK.items()}
            for name, joined in block.get_submodule("attention.project").state_dict().items():
                for part, weight in zip(("query", "key", "value"), joined.chunk(3), strict=True):
                    weights[f"{layer}.attention.self.{part}.{name}"] = weight
        for prefix, module in modules.items():
            weights |= {name: weight.detach() for name, weight in module.named_parameters(prefix, recurse=False)}
        return f"BertFor{task}", weights
