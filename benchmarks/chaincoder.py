"""The `chaincoder` training step beside torch's own Transformer layers, and tokenising beside a recursive walk."""

import ast
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import ON_GPU, Row, Update, engine_for, race, race_steps
from rayjobs.models.chaincoder.examples import FRAMES
from rayjobs.models.chaincoder.generate import write_problems
from rayjobs.models.chaincoder.syntax import parse, to_pairs
from rayjobs.models.chaincoder.task import Batch
from rayjobs.models.chaincoder.vocabulary import PAD, Vocabulary

WIDTH, HEADS, ENCODER, DECODER, PROBLEMS = (512, 8, 4, 12, 64) if ON_GPU else (128, 4, 2, 3, 16)
POSITIONS, EXAMPLES, PROGRAMS, STEPS = 256, 8, 3, 3


class PlainModel(nn.Module):
    """The same network on padded tensors. Its encoder also runs once per problem."""

    def __init__(self, ids: int, example_ids: int, words: int) -> None:
        super().__init__()
        layer: dict[str, Any] = {"dim_feedforward": 4 * WIDTH, "dropout": 0.0, "batch_first": True}
        self.tokens, self.examples, self.words = (nn.Embedding(size, WIDTH) for size in (ids, example_ids, words))
        nn.init.normal_(self.tokens.weight, std=WIDTH**-0.5)
        self.positions = nn.ParameterList(torch.randn(POSITIONS, WIDTH) * WIDTH**-0.5 for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.samples = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, **layer), 1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, **layer), ENCODER)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, **layer), DECODER)
        self.bias = nn.Parameter(torch.zeros(ids))

    def placed(self, stack: int, x: Tensor) -> Tensor:
        return self.norms[stack](x + self.positions[stack][: x.shape[1]])

    def forward(self, grid: Tensor, words: Tensor, padding: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """`grid` is [problems, positions, 2, examples]."""
        merged = self.samples(self.placed(0, self.examples(grid.flatten(0, 2))))[:, 0]
        x = torch.cat([self.words(words), merged.view(*grid.shape[:3], -1).sum(2)], 1)
        memory = self.encoder(self.placed(1, x), src_key_padding_mask=padding)
        states = self.decoder(
            self.placed(2, self.tokens(inputs)),
            memory.repeat_interleave(PROGRAMS, 0),
            nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], inputs.device),
            memory_key_padding_mask=padding.repeat_interleave(PROGRAMS, 0),
            tgt_is_causal=True,
        )
        logits = nn.functional.linear(states, self.tokens.weight, self.bias)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)


def padded(batch: Batch) -> list[Tensor]:
    """The same batch for `PlainModel`."""
    prompt, targets = batch.prompt, batch.targets
    assert prompt and prompt.description is not None
    counts = torch.from_numpy(batch.records.lengths("description"))
    sizes = prompt.layout.pad(torch.ones_like(prompt.order)).sum(1) - counts
    grid = nn.utils.rnn.pad_sequence(list(prompt.columns[prompt.pairs].split(sizes.tolist())), batch_first=True)
    words = torch.from_numpy(batch.records.padded("description"))
    padding = torch.cat([words == PAD, grid[:, :, 0, 0] == PAD], 1)
    return [grid, words, padding, targets.layout.pad(targets.inputs), targets.layout.pad(targets.outputs)]


def training() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_problems(Path(folder), {"train": 30 * PROBLEMS})
        task = {"type": "chaincoder", "width": WIDTH, "heads": HEADS, "positions": POSITIONS, "max_example_pairs": 64}
        config = {
            "task": task | {"encoder_layers": ENCODER, "decoder_layers": DECODER, "description": {"max_tokens": 64}},
            "sources": {"problems": {"train": f"{folder}/train.jsonl"}},
            "batch": {"size": PROBLEMS},
            "curriculum": {"io": EXAMPLES, "code": PROGRAMS},
            "optimizer": {"type": "adam", "lr": 1e-4, "clip": 0.5},
            "train": {"steps": 100_000},
        }
        with engine_for(config) as engine:
            device, coder = engine.group.device, engine.task.coder  # type: ignore[attr-defined]
            sizes = len(coder.vocabulary), coder.vocabulary.first_frame + FRAMES, len(coder.words)

            def baseline() -> list[Update]:
                model = PlainModel(*sizes).to(device)
                return [Update(model, torch.optim.Adam(model.parameters(), 1e-4), 0.5)]

            return race_steps(
                f"training, width {WIDTH}, {EXAMPLES} examples and {PROGRAMS} programs",
                "problems/s",
                engine,
                baseline=baseline,
                convert=lambda batch: [each.to(device) for each in padded(batch)],
                size=lambda batch: len(batch.records),
                steps=STEPS,
            )


def plain_tokens(source: bytes, ids: dict[Any, int]) -> list[int]:
    """S3 and S4 by the obvious recursion, with names numbered as they come, and without S1, S2 or spelling."""
    frames, leaves, text = [], [], []
    names: dict[str, str] = {}

    def leaf(value: Any) -> None:
        frames.append("".join(text))
        leaves.append(value)
        text.clear()

    def walk(node: Any) -> None:
        if isinstance(node, list):
            text.append("[")
            for item in node:
                walk(item)
                text.append(",")
            text.append("]")
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            leaf("")
        elif isinstance(node, ast.Constant):
            text.append("Constant(value=")
            for piece in node.value if isinstance(node.value, str) and node.value else [node.value]:
                leaf((type(piece), piece))
            text.append(")")
        elif isinstance(node, ast.AST) and (node._fields or isinstance(node, ast.expr_context)):
            text.append(f"{type(node).__name__}(")
            for field, value in ast.iter_fields(node):
                text.append(f"{field}=")
                walk(value)
            text.append(")")
        elif isinstance(node, ast.AST):
            leaf(type(node))
        elif isinstance(node, str):
            leaf(names.setdefault(node, f"var_{len(names)}"))
        else:
            text.append(str(node))

    walk(ast.parse(source))
    leaf(None)
    return [ids.setdefault(token, len(ids)) for token in frames + leaves]


def tokenising() -> Row:
    sources = [file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib"), "email").glob("*.py"))]
    lines = sum(source.count(b"\n") for source in sources)
    seen = [to_pairs(parse(source)) for source in sources]
    content, frames = ({text: 1 for each in seen for text in getattr(each, part)} for part in ("accessories", "frames"))
    vocabulary = Vocabulary.fit(content, frames, size=16_000)
    ids: dict[Any, int] = {}
    ours, theirs = race(
        lambda: [vocabulary.encode(to_pairs(parse(source))) for source in sources],
        lambda: [plain_tokens(source, ids) for source in sources],
    )
    return Row("tokenising, from text to ids", "lines/s", lines / ours, lines / theirs, "a recursive walk")


def rows() -> list[Row]:
    return [*training(), tokenising()]
