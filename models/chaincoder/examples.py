"""Input/output examples as (frame, content) ids, and the alignment of a problem's examples.

An example is the literal `([[word, ...], ...], [[word, ...], ...])`. Its frames are few, and differ only in the gap
that they span and in whether a minus sign closes before or opens after it. So they are numbered by rule, not fitted.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rayjobs.models.chaincoder.syntax import END, constant_pieces
from rayjobs.models.chaincoder.vocabulary import ALIGN, Vocabulary

INPUT, OUTPUT, LINE, FINISH, WORD = range(0, 20, 4)
"""The gaps. A frame is its gap, plus 2 after a negative number, plus 1 before one. Those below `WORD` start a line."""
OPERAND, HOLD = 20, 21
FRAMES = 22

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,999}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+")


@lru_cache(maxsize=1 << 14)
def _word(word: str) -> tuple[bool, list[str]]:
    """Whether it is a negative number, and its accessories. `007` and `nan` are strings."""
    for pattern, kind in ((_INTEGER, int), (_FLOAT, float)):
        if pattern.fullmatch(word):
            return word[0] == "-", constant_pieces(kind(word.lstrip("-")))
    return False, constant_pieces(word)


def encode_example(given: str, wanted: str, vocabulary: Vocabulary, limit: int) -> list[int] | None:
    """Frame and content ids in turn, or None beyond `limit` pairs. A blank line holds one empty string."""
    content, base = vocabulary.content, vocabulary.first_frame
    ids: list[int] = []
    was_negative = False
    for gap, side in ((INPUT, given), (OUTPUT, wanted)):
        for line in side.rstrip().split("\n"):
            for word in line.split(maxsplit=limit) or [""]:
                if len(word) > 2 * limit:
                    return None
                negative, pieces = _word(word)
                frame = gap + 2 * was_negative + negative
                if negative:
                    ids += base + frame, *content["USub()"]
                    frame = OPERAND
                for piece in pieces:
                    for index in content[piece]:
                        ids += base + frame, index
                        frame = HOLD
                if len(ids) >= 2 * limit:
                    return None
                gap, was_negative = WORD, negative
            gap = LINE
    return [*ids, base + FINISH + 2 * was_negative, *content[END]]


def align(examples: Sequence[np.ndarray], first_frame: int, room: int) -> np.ndarray:
    """Examples of [pairs, 2] as [examples, positions, 2], with `ALIGN` in the gaps.

    Each line is right-aligned in a slot as wide as its longest version. Examples that differ in their numbers of lines,
    or whose slots would need more than `room` positions, are padded at the end instead.
    """
    pairs, sizes = np.concatenate(examples), np.array([len(each) for each in examples])
    rows = np.repeat(np.arange(len(sizes)), sizes)
    places = np.arange(len(pairs)) - np.repeat(sizes.cumsum() - sizes, sizes)
    starts = np.flatnonzero(pairs[:, 0] < first_frame + WORD)
    if len(starts) % len(sizes) == 0:
        gaps = ((pairs[starts, 0] - first_frame) // 4).reshape(len(sizes), -1)
        ends = np.append(starts[1:], len(pairs))
        slot_ends = (ends - starts).reshape(gaps.shape).max(0).cumsum()
        if (gaps == gaps[0]).all() and slot_ends[-1] <= room:
            places = np.arange(len(pairs)) + np.repeat(np.tile(slot_ends, len(sizes)) - ends, ends - starts)
    grid = np.full((len(sizes), places.max() + 1, 2), ALIGN, np.int64)
    grid[rows, places] = pairs
    return grid
