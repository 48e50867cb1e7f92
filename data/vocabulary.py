"""Word vocabularies, and tokenisers from Hugging Face."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PositiveInt

from rayjobs.errors import UserError
from rayjobs.settings import DataPath, Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPECIALS = ("<pad>", "<unk>", "<bos>", "<eos>")
PAD, UNK, BOS, EOS = range(len(SPECIALS))
TEXTS_AT_ONCE = 512
"""A tokeniser's results take a hundred bytes a token, and it is quicker while they stay in the processor's cache."""


class VocabSettings(Settings):
    size: PositiveInt | None = 50_000
    """The most words that get an id, beside the four special ones."""
    min_count: PositiveInt = 1
    """The fewest uses in the training text that earn a word an id."""
    lower: bool = False
    """Lower-case the text, before words are counted."""
    words: DataPath | None = None
    """A file with a word at the start of each line. Only these words may get an id."""


def _split(texts: Iterable[str], lower: bool) -> tuple[list[str], np.ndarray, np.ndarray]:
    """`str.split` on each text: the distinct words, each use's place among them, and how many uses each text has."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts = pc.utf8_split_whitespace(pa.array(map(str.lower, texts) if lower else texts, pa.large_string()))
    found = parts.flatten()
    real = pc.binary_length(found).to_numpy() > 0  # white space at either end leaves an empty part
    words = found.filter(real).dictionary_encode()
    lengths = np.diff(np.append(0, real.cumsum())[parts.offsets.to_numpy()])
    return words.dictionary.to_pylist(), words.indices.to_numpy(), lengths


def count_words(texts: Iterable[str], *, lower: bool) -> Counter[str]:
    words, uses, _ = _split(texts, lower)
    return Counter(dict(zip(words, np.bincount(uses).tolist(), strict=True)))


class Vocabulary:
    """Whitespace-separated words and their ids: the specials, then the most frequent word first."""

    def __init__(self, words: Sequence[str], *, lower: bool = False) -> None:
        self.words = list(words)
        self.lower = lower
        # Text cannot spell a marker: a literal "<eos>" would end a sentence and a "<pad>" would go unscored.
        self.ids = {word: index for index, word in enumerate(self.words) if index >= len(SPECIALS)}

    @classmethod
    def fit(cls, counts: Counter[str], settings: VocabSettings) -> "Vocabulary":
        words = [word for word, count in counts.items() if count >= settings.min_count and word not in SPECIALS]
        if settings.words:
            allowed = _word_list(settings.words, settings.lower)
            words = [word for word in words if word in allowed]
        if counts and not words:
            raise UserError("no word of the training text earns an id. Lower vocab.min_count, or check vocab.words.")
        words.sort(key=lambda word: (-counts[word], word))
        return cls([*SPECIALS, *words[: settings.size]], lower=settings.lower)

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        words, uses, lengths = _split(texts, self.lower)
        return np.fromiter(map(self.ids.get, words, repeat(UNK)), np.int32)[uses], lengths

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[index] for index in ids)

    def state(self) -> dict[str, Any]:
        """What `Vocabulary(**state)` takes."""
        return {"words": self.words, "lower": self.lower}


def _word_list(file: str, lower: bool) -> set[str]:
    from rayjobs.data.readers.base import Piece
    from rayjobs.data.readers.text import read_lines

    words = set()
    for number, line in read_lines(Piece(file, 0)):
        if not isinstance(line, str):
            raise UserError(f"{file}:{number}: {line.problem}.")
        words.update((line.lower() if lower else line).split()[:1])
    return words


def load_tokenizer(name: str) -> "Tokenizer":
    """A tokeniser from a `tokenizer.json`, a folder that holds one, or a model's name on Hugging Face."""
    from tokenizers import Tokenizer

    try:
        if os.path.exists(name):
            tokenizer = Tokenizer.from_file(os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name)
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"cannot load the tokeniser '{name}': {str(error).splitlines()[0]}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode_texts(tokenizer: "Tokenizer", texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """All ids end to end with no markers added, and how many each text has."""
    ids, lengths = array("I"), []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        for each in tokenizer.encode_batch_fast(list(texts[start : start + TEXTS_AT_ONCE]), add_special_tokens=False):
            ids.fromlist(each.ids)
            lengths.append(len(each))
    return np.array(ids, np.int32), np.array(lengths, np.int64)
