"""A run's `metrics.jsonl` as columns, and columns as curves short enough to draw."""

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from rayjobs import storage
from rayjobs.errors import UserError

Columns = dict[str, np.ndarray]
"""By name: [lines], with NaN where a line has no such number."""

SAMPLES = 256


def _numeric_names(content: bytes) -> list[str]:
    """From a sample of the lines and of the evaluations, since parsing a million in Python takes too long."""
    names: dict[str, None] = {}
    stride = len(content) // SAMPLES + 1
    spots = [*range(0, len(content), stride), len(content) - 1]
    spots += [content.find(b'"valid/', spot, spot + stride + 7) for spot in spots]
    for start in sorted({content.rfind(b"\n", 0, spot) + 1 for spot in spots if spot >= 0}):
        line = json.loads(content[start : content.index(b"\n", start)])
        names |= {name: None for name, value in line.items() if type(value) in (int, float)}
    return list(names)


def _numbers(column: pa.Array) -> np.ndarray:
    """`to_numpy` would import pandas, which takes ten times as long as a usual report."""
    present, values = column.buffers()
    known = np.unpackbits(np.frombuffer(present, np.uint8), count=len(column), bitorder="little") if present else True
    return np.where(known, np.frombuffer(values, np.float64, len(column)), np.nan)


def read_columns(run: str, names: list[str] | None = None) -> Columns:
    """The named numbers, or all of them, and `phase` as text."""
    try:
        content = storage.read(f"{run}/metrics.jsonl")
    except FileNotFoundError:
        return {}
    if not (content := content[: content.rfind(b"\n") + 1]):  # the last line may be half written
        return {}
    try:
        fields = dict.fromkeys(["step", "seconds", *(names or _numeric_names(content))], pa.float64())
        schema = pa.schema(fields | {"phase": pa.string()})
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(pa.BufferReader(content), parse_options=options)
    except ValueError as error:
        raise UserError(f"{run}/metrics.jsonl is damaged, so its curves are missing: {error}") from None
    phases = table["phase"].to_pylist() if table["phase"].null_count < len(table) else [None] * len(table)
    return {name: _numbers(table[name].combine_chunks()) for name in fields} | {"phase": np.array(phases, object)}


def weights_of(metric: str) -> dict[str, float]:
    """The columns that make up a score, from its name: a metric, or `mean(2 a, 1 b)`."""
    parts = re.findall(r"(?:^mean\(|, )([0-9.e+-]+) (.+?)(?=, [0-9]|\)$)", metric)
    return {f"valid/{name}": float(weight) for weight, name in parts or [(1, metric)]}


def score_of(columns: Columns, metric: str) -> np.ndarray:
    weights, missing = weights_of(metric), np.full_like(columns["step"], np.nan)
    return np.average([columns.get(name, missing) for name in weights], axis=0, weights=list(weights.values()))


def curve(x: np.ndarray, y: np.ndarray, points: int = 600) -> dict[str, Any]:
    """About `points` points at most. Both ends and each stretch's extremes stay, so no spike or best is lost."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) > points:
        size = -(-2 * len(y) // points)
        stretches = np.pad(y, (0, -len(y) % size), "edge").reshape(-1, size)
        starts = np.arange(len(stretches)) * size
        kept = np.unique([0, len(y) - 1, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1))])
        x, y = x[kept], y[kept]
    return {"x": x.tolist(), "y": [float(f"{value:.6g}") for value in y.tolist()]}
