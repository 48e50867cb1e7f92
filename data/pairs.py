"""Pairs of texts on their way to a model: counting words, filtering, encoding and teacher forcing."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from rayjobs.data.blocks import Block
from rayjobs.data.readers.pairs import SIDES
from rayjobs.data.records import Records, ragged
from rayjobs.data.vocabulary import BOS, EOS, count_words
from rayjobs.errors import UserError
from rayjobs.settings import Settings

Encode = Callable[[Sequence[str]], tuple[np.ndarray, np.ndarray]]
"""From texts to all their ids end to end, and how many each has: a vocabulary's `encode`."""


class PairLimits(Settings):
    """The lengths that a pair may have. A task's `Settings` subclasses this."""

    max_length: PositiveInt = 256
    """The most tokens on either side of a pair. A longer pair is skipped and counted."""
    min_length: PositiveInt = 1
    """The fewest tokens on either side of a pair."""
    truncate: PositiveInt | None = None
    """Cut each side to this many tokens, before the limits apply."""

    @model_validator(mode="after")
    def _room_for_a_pair(self) -> Self:
        if self.min_length > min(self.max_length, self.truncate or self.max_length):
            raise ValueError("min_length must not exceed max_length or truncate")
        return self


def count_pair_words(block: Block[Any], *, lower: bool) -> Counter[tuple[str, str]]:
    """A survey: the uses of each (side, word)."""
    counts = {side: count_words((row[side] for row in block.rows), lower=lower) for side in SIDES}
    return Counter({(side, word): count for side in SIDES for word, count in counts[side].items()})


def side_counts(surveys: Iterable[Counter[tuple[str, str]]], *sides: str) -> Counter[str]:
    """The uses of each word on the named sides, over several sources' surveys."""
    total: Counter[str] = Counter()
    for survey in surveys:
        for (side, word), count in survey.items():
            if side in sides:
                total[word] += count
    return total


def encode_pairs(
    block: Block[Any], source: Encode, target: Encode, limits: PairLimits | None, *, keep_text: bool = False
) -> dict[str, Any]:
    """The columns `src` and `tgt`, as ids without markers, and with `keep_text` the target as written, `reference`.

    Without `limits`, only pairs with an empty side are skipped.
    """
    sides = [encode([row[side] for row in block.rows]) for side, encode in zip(SIDES, (source, target), strict=True)]
    whole = np.stack([lengths for _, lengths in sides])  # [2, rows]
    lengths = np.minimum(whole, limits.truncate) if limits and limits.truncate else whole
    faults = {"blank source": whole[0] == 0, "blank target": whole[1] == 0}
    if limits:
        faults[f"longer than task.max_length ({limits.max_length} tokens)"] = lengths.max(0) > limits.max_length
        faults[f"shorter than task.min_length ({limits.min_length} tokens)"] = lengths.min(0) < limits.min_length
    kept = np.ones(len(block.rows), bool)
    for reason, faulty in faults.items():
        for row in np.flatnonzero(faulty & kept).tolist():
            block.skip(row, reason)
        kept &= ~faulty
    for row in np.flatnonzero(kept & (lengths < whole).any(0)).tolist():
        block.cut(row, f"longer than task.truncate ({lengths[:, row].max()} tokens)")

    columns: dict[str, Any] = {}
    for side, (ids, had), has in zip(SIDES, sides, lengths, strict=True):
        positions = np.arange(len(ids)) - np.repeat(had.cumsum() - had, had)
        columns[side] = ragged(ids[positions < np.repeat(has * kept, had)], has[kept])
    if keep_text:
        columns["reference"] = [block.rows[row]["tgt"] for row in np.flatnonzero(kept)]
    return columns


def pair_lengths(records: Records) -> np.ndarray:
    """What each pair counts as in a batch of tokens: the longer of its source + 2 and its target + 1."""
    return np.maximum(records.lengths("src") + 2, records.lengths("tgt") + 1)


class Forced(NamedTuple):
    """Targets for teacher forcing, end to end. `records.pad` lays them out in rows."""

    inputs: np.ndarray
    """Each target after a start marker."""
    outputs: np.ndarray
    """Each target before an end marker."""
    lengths: np.ndarray


def teacher_forced(ids: np.ndarray, lengths: np.ndarray) -> Forced:
    """From targets without markers, such as `records.flat("tgt")` and `records.lengths("tgt")`."""
    ends = lengths.cumsum()
    return Forced(np.insert(ids, ends - lengths, BOS), np.insert(ids, ends, EOS), lengths + 1)


def source_texts(block: Block[Any]) -> list[str]:
    """What to predict from: each row's `src`, or its `text` where the file has plain lines."""
    texts = [row.get("src", row.get("text")) for row in block.rows]
    for line, text in zip(block.lines, texts, strict=True):
        if not isinstance(text, str):
            raise UserError(f"record {line} has no text to read. Give it a string under 'src'.")
    return [str(text) for text in texts]
