"""`translation` at the sizes of the Multi30k recipe, or on a GPU the base Transformer's: training beside
`nn.Transformer`, and beam search beside `transformers`' cached `generate`."""

import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import ON_GPU, Row, Update, engine_for, race, race_steps
from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.data.records import pad
from rayjobs.data.vocabulary import BOS, EOS, PAD, UNK
from rayjobs.engine.engine import Engine
from rayjobs.models.layers.positions import sinusoids
from rayjobs.models.translation.task import PREDICT_TOKENS, Batch

WIDTH, HEADS, ENCODER, DECODER, INNER = (512, 8, 6, 6, 2048) if ON_GPU else (128, 4, 4, 3, 384)
WORDS, BATCH, PAIRS, SENTENCES = (16_000, 16_384, 60_000, 512) if ON_GPU else (5000, 1400, 8000, 64)
DROPOUT, STEPS, BEAM, OUTPUT = 0.15, 6, 5, 18


class PlainModel(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        nn.init.normal_(self.embedding.weight, std=WIDTH**-0.5)
        self.positions = nn.Buffer(sinusoids(256, WIDTH))
        self.dropout = nn.Dropout(DROPOUT)
        keys: dict[str, Any] = {"batch_first": True, "norm_first": True}
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, DROPOUT, **keys)
        encoder = nn.TransformerEncoder(layer, ENCODER, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.body = nn.Transformer(WIDTH, HEADS, ENCODER, DECODER, INNER, DROPOUT, custom_encoder=encoder, **keys)
        for module in self.body.modules():  # the recipe has no dropout within attention or feed-forward layers
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = 0.0

    def embed(self, ids: Tensor) -> Tensor:
        return self.dropout(self.embedding(ids) * WIDTH**0.5 + self.positions[: ids.shape[1]])

    def forward(self, sources: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        hidden = self.body(
            self.embed(sources),
            self.embed(inputs),
            tgt_mask=self.body.generate_square_subsequent_mask(inputs.shape[1], inputs.device),
            tgt_is_causal=True,
            src_key_padding_mask=sources == PAD,
            memory_key_padding_mask=sources == PAD,
        )
        real = outputs != PAD
        return nn.functional.cross_entropy(hidden[real] @ self.embedding.weight.T, outputs[real], label_smoothing=0.1)


def write_corpus(folder: Path, pairs: int = PAIRS) -> list[str]:
    """Zipf-distributed words, in sentences of about 15 subwords whose translations differ in length by a few."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (WORDS, 3))])
    lengths = rng.gamma(7, 1.7, pairs).astype(int) + 3
    sides = {"src": lengths, "tgt": np.maximum(lengths + rng.normal(0, 2.5, pairs).round().astype(int), 2)}
    lines = {
        side: [" ".join(words[(WORDS ** rng.random(length)).astype(int)]) for length in each]
        for side, each in sides.items()
    }
    for side, each in lines.items():
        (folder / side).write_text("\n".join(each))
    return lines["src"][:SENTENCES]


def training(engine: Engine) -> list[Row]:
    device = engine.group.device

    def baseline() -> list[Update]:
        model = PlainModel(len(engine.task.subwords)).to(device)
        return [Update(model, torch.optim.AdamW(model.parameters(), 1e-3, fused=True), 1.0)]

    def padded(batch: Batch) -> list[Tensor]:
        sources, inputs, outputs, _ = batch
        return [layout.pad(ids).to(device) for ids, layout in (sources, inputs, (outputs, inputs.layout))]

    return race_steps(
        f"training, {ENCODER}+{DECODER} Transformer of {WIDTH}",
        "target tokens/s",
        engine,
        baseline=baseline,
        convert=padded,
        size=lambda batch: len(batch.outputs),
        steps=STEPS,
    )


def generator(engine: Engine, texts: list[str]) -> Callable[[], object]:
    """Pegasus is the same network: pre-norm, sinusoidal positions and one scaled embedding."""
    from transformers import PegasusConfig, PegasusForConditionalGeneration

    subwords, device = engine.task.subwords, engine.group.device
    sizes = {"encoder_layers": ENCODER, "decoder_layers": DECODER, "d_model": WIDTH, "vocab_size": len(subwords)}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_attention_heads": HEADS, f"{half}_ffn_dim": INNER}
    markers = {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": BOS, "forced_eos_token_id": None}
    config = PegasusConfig(activation_function="relu", scale_embedding=True, **sizes, **markers)
    model = PegasusForConditionalGeneration(config).to(device).eval()

    def generate() -> None:
        ids, lengths = subwords.encode(texts)
        sources = torch.from_numpy(pad(ids, lengths)).long().to(device)
        for rows in by_length(lengths, PREDICT_TOKENS[device.type] // BEAM):
            some = sources[rows, : lengths[rows].max()]
            found = model.generate(
                some, attention_mask=some != PAD, num_beams=BEAM, max_new_tokens=OUTPUT, suppress_tokens=[PAD, UNK, BOS]
            )
            assert found.shape[1] == OUTPUT + 1
            subwords.tokenizer.decode_batch(found.tolist())

    return generate


@torch.no_grad()
def prediction(engine: Engine, texts: list[str]) -> Row:
    """Untrained models never end a sentence, so both sides decode `OUTPUT` tokens for each."""
    task, block = engine.task, Block(engine.config.main, "predict", [{"src": text} for text in texts])
    task.settings = task.settings.model_copy(update={"max_length": OUTPUT - 1})
    model = task.build_model().to(engine.group.device).eval()

    def predict() -> None:
        assert all(each["cut"] for each in task.predict(model, block))

    others = [generator(engine, texts)] if find_spec("transformers") else []
    rates = [len(texts) / seconds for seconds in race(predict, *others, rounds=3)]
    return Row(f"prediction, beam {BEAM}, {OUTPUT} tokens", "records/s", *rates, against="transformers' generate")


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        texts = write_corpus(Path(folder))
        shape = {"width": WIDTH, "heads": HEADS, "encoder_layers": ENCODER, "decoder_layers": DECODER}
        dropouts = {"dropout": DROPOUT, "attention_dropout": 0, "activation_dropout": 0}
        config = {
            "task": {"type": "translation", "subwords": {"size": WORDS}, "feed_forward": INNER, **shape, **dropouts},
            "sources": {"pairs": {"train": {side: f"{folder}/{side}" for side in ("src", "tgt")}}},
            "batch": {"size": BATCH, "unit": "tokens"},
            "optimizer": {"type": "adamw", "lr": 1e-3, "clip": 1.0},
            "train": {"steps": 100_000},
        }
        with engine_for(config) as engine:
            return [*training(engine), prediction(engine, texts)]
