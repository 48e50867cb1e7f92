"""Text as ids, by a word vocabulary or a Hugging Face tokeniser.

A recurrent model puts the word vocabulary's special ids in front of a tokeniser's. A Transformer keeps the tokeniser's
own ids and end marker, so that its weights mean the same to other libraries.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from rayjobs.data.vocabulary import BOS, EOS, PAD, SPECIALS, UNK, Vocabulary, encode_texts, load_tokenizer
from rayjobs.models.lm.settings import Settings

END_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def _own_end(tokenizer: Tokenizer) -> int:
    """The id of the tokeniser's end marker, which is added if it has none."""
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    marker = next((each for each in END_MARKERS if each in special), END_MARKERS[0])
    if marker not in special:
        tokenizer.add_special_tokens([marker])
    return int(tokenizer.get_vocab()[marker])


def fit_state(settings: Settings, counts: Counter[Any]) -> dict[str, Any]:
    """The vocabulary or tokeniser, and how often each id occurs. `counts` is by word, or by id for a tokeniser, and
    holds the number of lines under None."""
    lines = counts.pop(None, 0)
    state: dict[str, Any]
    if settings.tokenizer_name:
        tokenizer = load_tokenizer(settings.tokenizer_name)
        state = {"end": _own_end(tokenizer)} if settings.is_transformer else {}
        size = max(tokenizer.get_vocab().values()) + 1
        uses = [0] * (0 if settings.is_transformer else len(SPECIALS)) + [counts[index] for index in range(size)]
        state["tokenizer"] = tokenizer.to_str()
    else:
        vocabulary = Vocabulary.fit(counts, settings.vocab)
        uses = [0] * len(SPECIALS) + [counts[word] for word in vocabulary.words[len(SPECIALS) :]]
        uses[UNK] = counts.total() - sum(uses)
        state = {"vocabulary": vocabulary.state()}
    uses[state.get("end", EOS)] += lines
    return state | {"uses": uses}


class Codec:
    def __init__(self, state: dict[str, Any]) -> None:
        self.tokenizer = Tokenizer.from_str(state["tokenizer"]) if "tokenizer" in state else None
        self.vocabulary = Vocabulary(**state.get("vocabulary", {"words": SPECIALS}))
        self.size = len(state["uses"])
        self.end: int = state.get("end", EOS)
        self.specials = 0 if "end" in state else len(SPECIALS)
        """How many ids in front are ours."""
        self.banned = [PAD, UNK, BOS] if self.specials else []
        """What a continuation never holds."""

    def stream(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Ids with an end marker before the first line and after each, and each line's length with its marker."""
        if self.tokenizer:
            ids, lengths = encode_texts(self.tokenizer, texts)
            ids += self.specials
        else:
            ids, lengths = self.vocabulary.encode(texts)
        return np.insert(ids, np.append(0, np.cumsum(lengths)), self.end), lengths + 1

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer:
            return str(self.tokenizer.decode([index - self.specials for index in ids if index >= self.specials]))
        return self.vocabulary.decode(ids)

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(str(folder / "tokenizer.json"))
        else:
            (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in self.vocabulary.words), encoding="utf-8")

    def as_tokenizer(self) -> Tokenizer:
        """A tokeniser that gives a Transformer's inputs for a text: the end marker, then the text's ids."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str()) if self.tokenizer else _word_tokenizer(self.vocabulary)
        marker = tokenizer.id_to_token(self.end)
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[marker, "$A"], pair=[marker, "$A", marker, "$B"], special_tokens=[(marker, self.end)]
        )
        return tokenizer


def _word_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary.words)}, SPECIALS[UNK]))
    steps: list[Any] = [
        normalizers.Replace(Regex("[\x1c-\x1f]"), " "),  # only Python takes these for whitespace
        normalizers.Replace(Regex(rf"(?<!\S)({'|'.join(SPECIALS)})(?!\S)"), SPECIALS[UNK]),
    ]
    if vocabulary.lower:
        # Python lowers a word's last sigma to its final form, and `Lowercase` goes letter by letter.
        steps = [normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς"), normalizers.Lowercase(), *steps]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer
