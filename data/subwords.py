"""A byte-pair vocabulary, trained by `tokenizers` from word counts."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from rayjobs.data.vocabulary import SPECIALS, UNK, encode_texts
from rayjobs.settings import Settings

MOST_WORDS = 20_000_000
"""The trainer reads text, not counts. The counts of a larger corpus are scaled down to about this many words."""


class SubwordSettings(Settings):
    size: PositiveInt = 32_000
    """The most ids, with the four special ones. Every character of the training text gets one, even beyond that."""
    min_count: PositiveInt = 2
    """The fewest uses that earn a pair of subwords an id of its own."""
    lower: bool = False
    """Lower-case the text."""


def _as_text(counts: Counter[str], scale: int) -> Iterator[str]:
    for word, count in counts.items():
        uses = -(-count // scale)
        for done in range(0, uses, 10_000):
            yield f"{word} " * min(uses - done, 10_000)


class Subwords:
    """Subwords and their ids, the specials first. Decoding gives the text back, in NFC and with single spaces."""

    def __init__(self, pieces: Sequence[str], merges: Sequence[Sequence[str]], *, lower: bool = False) -> None:
        from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

        self.pieces, self.merges, self.lower = list(pieces), [list(pair) for pair in merges], lower
        # The specials are not added tokens and punctuation stands alone, so text cannot spell a marker.
        ids = {piece: index for index, piece in enumerate(pieces)}
        self.tokenizer = Tokenizer(models.BPE(ids, [(left, right) for left, right in merges], unk_token=SPECIALS[UNK]))
        self.tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * lower])
        # Marking the start of a word, unlike marking its inner pieces, trains to the same ids every time.
        self.tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
        )
        self.tokenizer.decoder = decoders.Metaspace()

    @classmethod
    def fit(cls, counts: Counter[str], settings: SubwordSettings) -> "Subwords":
        from tokenizers.pre_tokenizers import WhitespaceSplit
        from tokenizers.trainers import BpeTrainer

        scale = counts.total() // MOST_WORDS + 1
        trainer = BpeTrainer(
            vocab_size=settings.size,
            min_frequency=-(-settings.min_count // scale),
            special_tokens=list(SPECIALS),
            show_progress=False,
        )
        tokenizer = cls(SPECIALS, [], lower=settings.lower).tokenizer
        # Each distinct word is normalised and split once here, not at every use by the trainer.
        parts: Counter[str] = Counter()
        for word, count in counts.items():
            for part, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(word)):
                parts[part] += count
        tokenizer.normalizer, tokenizer.pre_tokenizer = None, WhitespaceSplit()
        tokenizer.train_from_iterator(_as_text(parts, scale), trainer)
        model = json.loads(tokenizer.to_str())["model"]
        return cls(sorted(model["vocab"], key=model["vocab"].get), model["merges"], lower=settings.lower)

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        return encode_texts(self.tokenizer, texts)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.tokenizer.decode(list(ids)).split())

    def state(self) -> dict[str, Any]:
        """What `Subwords(**state)` takes."""
        return {"pieces": self.pieces, "merges": self.merges, "lower": self.lower}
