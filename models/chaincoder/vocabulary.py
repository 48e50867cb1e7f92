"""Ids for frames and accessories. What has no id is spelled from smaller pieces, so nothing is ever unknown."""

import ast
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from rayjobs.models.chaincoder.grammar import ATOM, ATOMS, CONTEXTS, FIELDLESS
from rayjobs.models.chaincoder.names import POOLS
from rayjobs.models.chaincoder.syntax import END, HOLD, LARGEST_WHOLE, NotAProgram, Pairs, to_tree

PAD, BOS, SEP, EOS, ALIGN = range(5)
"""`PAD` equalises the records of a batch, and `ALIGN` the examples of a problem."""
FIRST_CONTENT = 5
LONGEST_PIECE = 256
"""In characters. It keeps the spelling of a huge frame linear."""

_CHARACTERS = [chr(code) for code in range(32, 127)]
BASE_CONTENT = tuple(
    dict.fromkeys(
        [
            HOLD,
            END,
            *map(str, range(LARGEST_WHOLE + 1)),
            *_CHARACTERS,
            *map(ascii, ["", "\n", *_CHARACTERS]),
            *(f"{name}()" for name in FIELDLESS),
            *(f"{pool}_{number}" for pool in POOLS for number in range(10)),
        ]
    )
)
BASE_FRAMES = (HOLD, *ATOMS, *(f",ctx={name}())" for name in CONTEXTS), ",kind=None)", ",keywords=[])")


class _Speller(dict[str, list[int]]):
    """The ids of any text: its own, or else the longest known pieces from left to right."""

    def __init__(self, texts: Sequence[str], first: int, *, frames: bool) -> None:
        self.ids = {text: first + index for index, text in enumerate(texts)}
        self.frames = frames
        super().__init__({text: [index] for text, index in self.ids.items()})

    def __missing__(self, text: str) -> list[int]:
        sizes = [len(match[0]) for match in ATOM.finditer(text)] if self.frames else [1] * len(text)
        cuts = [0, *accumulate(sizes)]
        ids, at = [], 0
        while at < len(sizes):
            ends = range(bisect_right(cuts, cuts[at] + LONGEST_PIECE) - 1, at, -1)
            end = next(end for end in ends if text[cuts[at] : cuts[end]] in self.ids)
            ids.append(self.ids[text[cuts[at] : cuts[end]]])
            at = end
        if len(self) < 2 * len(self.ids) + 100_000:
            self[text] = ids
        return ids


def _commonest(counts: Mapping[str, int], base: Sequence[str], size: int, min_count: int) -> list[str]:
    known = set(base)
    texts = [text for text, count in counts.items() if count >= min_count and text not in known]
    return [*base, *sorted(texts, key=lambda text: (-counts[text], text))[:size]]


class Vocabulary:
    """The markers, then content (the accessories), then frames. The encoder reads the markers and content too."""

    def __init__(self, content: Sequence[str] = BASE_CONTENT, frames: Sequence[str] = BASE_FRAMES) -> None:
        self.texts = ["<pad>", "<bos>", "<sep>", "<eos>", "<align>", *content, *frames]
        self.first_frame = FIRST_CONTENT + len(content)
        self.content = _Speller(content, FIRST_CONTENT, frames=False)
        self.frames = _Speller(frames, self.first_frame, frames=True)

    @classmethod
    def fit(
        cls, content: Mapping[str, int], frames: Mapping[str, int], *, size: int, min_count: int = 1
    ) -> "Vocabulary":
        """The base pieces, and up to `size` of the commonest others of each kind."""
        return cls(_commonest(content, BASE_CONTENT, size, min_count), _commonest(frames, BASE_FRAMES, size, min_count))

    def __len__(self) -> int:
        return len(self.texts)

    def state(self) -> dict[str, Any]:
        """What `Vocabulary(**state)` takes."""
        return {"content": self.texts[FIRST_CONTENT : self.first_frame], "frames": self.texts[self.first_frame :]}

    def encode(self, pairs: Pairs) -> list[int]:
        """BOS, S1, SEP, S2, SEP, S3, SEP, S4, EOS. Spelling keeps S3 and S4 in step, with `HOLD` opposite."""
        frames: list[int] = []
        accessories: list[int] = []
        for frame, accessory in zip(pairs.frames, pairs.accessories, strict=True):
            left, right = self.frames[frame], self.content[accessory]
            frames += left
            if len(left) + len(right) > 2:
                frames += self.frames[HOLD] * (len(right) - 1)
                accessories += self.content[HOLD] * (len(left) - 1)
            accessories += right
        outline = [index for frame in pairs.outline for index in self.frames[frame]]
        hint = [index for accessory in pairs.hint for index in self.content[accessory]]
        return [BOS, *outline, SEP, *hint, SEP, *frames, SEP, *accessories, EOS]

    def decode(self, ids: Iterable[int]) -> ast.Module:
        """The tree in a target's last two parts, S3 and S4."""
        parts: list[list[int]] = [[]]
        for index in ids:
            if index == EOS:
                break
            if index == SEP:
                parts.append([])
            elif index != BOS:
                parts[-1].append(index)
        else:
            raise NotAProgram("the tokens do not end")
        frames, accessories = [[], *parts][-2:]
        if any(index < self.first_frame for index in frames):
            raise NotAProgram("S3 holds something other than frames")
        if not all(FIRST_CONTENT <= index < self.first_frame for index in accessories):
            raise NotAProgram("S4 holds something other than accessories")
        return to_tree([self.texts[index] for index in frames], [self.texts[index] for index in accessories])
