"""Text as ids: by a word vocabulary, or by a Hugging Face tokeniser with the same special ids in front."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from rayjobs.data.vocabulary import EOS, SPECIALS, UNK, Vocabulary, encode_texts, load_tokenizer
from rayjobs.models.lm.settings import Settings


def fit_state(settings: Settings, counts: Counter[Any]) -> dict[str, Any]:
    """The vocabulary or tokeniser, and how often each id occurs. `counts` is by word, or by id for a tokeniser, and
    holds the number of lines under None."""
    lines = counts.pop(None, 0)
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
        size = max(tokenizer.get_vocab().values()) + 1
        uses = [0] * len(SPECIALS) + [counts[index] for index in range(size)]
        state: dict[str, Any] = {"tokenizer": tokenizer.to_str()}
    else:
        vocabulary = Vocabulary.fit(counts, settings.vocab)
        uses = [0] * len(SPECIALS) + [counts[word] for word in vocabulary.words[len(SPECIALS) :]]
        uses[UNK] = counts.total() - sum(uses)
        state = {"vocabulary": vocabulary.state()}
    uses[EOS] = lines
    return state | {"uses": uses}


class Codec:
    def __init__(self, state: dict[str, Any]) -> None:
        self.tokenizer = Tokenizer.from_str(state["tokenizer"]) if "tokenizer" in state else None
        self.vocabulary = Vocabulary(**state.get("vocabulary", {"words": SPECIALS}))

    def stream(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Ids with an end marker before the first line and after each, and each line's length with its marker."""
        if self.tokenizer:
            ids, lengths = encode_texts(self.tokenizer, texts)
            ids += len(SPECIALS)
        else:
            ids, lengths = self.vocabulary.encode(texts)
        return np.insert(ids, np.append(0, np.cumsum(lengths)), EOS), lengths + 1

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer:
            return str(self.tokenizer.decode([index - len(SPECIALS) for index in ids if index >= len(SPECIALS)]))
        return self.vocabulary.decode(ids)

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(str(folder / "tokenizer.json"))
        else:
            (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in self.vocabulary.words), encoding="utf-8")
