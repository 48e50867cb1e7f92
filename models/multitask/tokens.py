"""From text to the backbone's input: the tokeniser, its markers, and packed batches."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from rayjobs.data.readers.base import Piece
from rayjobs.data.readers.text import read_lines
from rayjobs.data.records import Records, ragged
from rayjobs.errors import UserError
from rayjobs.models.layers.layout import Layout
from rayjobs.models.multitask.settings import Scratch

MARKERS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}


class Tokens(NamedTuple):
    """Sequences end to end."""

    ids: Tensor
    """[tokens]"""
    segments: Tensor
    """[tokens]"""
    layout: Layout

    @classmethod
    def of(cls, records: Records) -> "Tokens":
        """From records that have the columns of `sequences`."""
        lengths = records.lengths("ids")
        layout = Layout.of(lengths)
        segments = layout.positions >= torch.from_numpy(records.array("second").repeat(lengths))
        return cls(torch.from_numpy(records.flat("ids")), segments.long(), layout)


class Marked(NamedTuple):
    """One sequence with its markers."""

    ids: Sequence[int]
    second: int
    """Where the second segment starts. It is the length where there is none."""


def lists(rows: Sequence[Sequence[int] | np.ndarray]) -> Any:
    """A column of lists of whole numbers, which keeps its type when all are empty."""
    values = np.concatenate([np.asarray(row, np.int32) for row in rows] or [np.empty(0, np.int32)])
    return ragged(values, np.array([len(row) for row in rows], np.int64))


def sequences(marked: Sequence[Marked]) -> dict[str, Any]:
    return {"ids": lists([each.ids for each in marked]), "second": np.array([each.second for each in marked], np.int32)}


class Pieces:
    """A tokeniser, and where it puts its markers. Those are read off an example, so that any encoder's will do."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.tokenizer = Tokenizer.from_str(state["tokenizer"])
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.size: int = self.tokenizer.get_vocab_size()
        markers = {name: self.tokenizer.token_to_id(token) for name, token in state["markers"].items()}
        self.pad: int = markers.get("pad_token") or 0
        self.mask: int | None = markers.get("mask_token")
        self.markers = [index for name, index in markers.items() if name != "unk_token" and index is not None]
        single, pair = self.tokenizer.encode("a"), self.tokenizer.encode("a", "a")
        self.start, self.end = _around(single)
        self.pair_start, self.middle, self.pair_end = _around(pair)
        self.pair_markers = len(self.pair_start) + len(self.middle) + len(self.pair_end)
        self._second_segment = sum(pair.type_ids) - pair.sequence_ids.count(1) if any(pair.type_ids) else None

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def split_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """Each text's ids, and each token's range of characters, [tokens, 2]."""
        encodings = self.tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [(each.ids, np.array(each.offsets, np.int32).reshape(-1, 2)) for each in encodings]

    def single(self, text: list[int]) -> Marked:
        ids = self.start + text + self.end
        return Marked(ids, len(ids))

    def pair(self, first: list[int], second: list[int]) -> Marked:
        ids = self.pair_start + first + self.middle + second + self.pair_end
        return Marked(ids, len(ids) - (0 if self._second_segment is None else len(second) + self._second_segment))


def _around(encoding: Encoding) -> list[list[int]]:
    """The markers before, between and after the texts of an encoding."""
    runs: list[list[int]] = [[] for _ in range(len(set(encoding.sequence_ids) - {None}) + 1)]
    run = 0
    for index, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            runs[run].append(index)
        else:
            run = text + 1
    return runs


def count_words(texts: Iterable[str], settings: Scratch) -> Counter[str]:
    """Words as BERT's tokeniser sees them."""
    normalizer, splitter = normalizers.BertNormalizer(lowercase=settings.lower), pre_tokenizers.BertPreTokenizer()
    counts = Counter[str]()
    for spelling, uses in Counter(" ".join(texts).split(" ")).items():  # the library is slow, so each goes through once
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(spelling)):
            counts[word] += uses
    return counts


def _fitted(words: Counter[str], size: int) -> list[str]:
    """Characters, then whole words. The library's WordPiece trainer gives another vocabulary on every run."""
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word:
            letters[letter] += count
    alphabet = sorted(letters, key=lambda letter: (-letters[letter], letter))[: size // 4]
    frequent = sorted(words, key=lambda word: (-words[word], word))
    return list(dict.fromkeys([*MARKERS.values(), *alphabet, *(f"##{letter}" for letter in alphabet), *frequent]))[
        :size
    ]


def _listed(file: str) -> list[str]:
    vocabulary = []
    for number, line in read_lines(Piece(file, 0)):
        if not isinstance(line, str):
            raise UserError(f"{file}:{number}: {line.problem}.")
        vocabulary.append(line)
    if missing := [marker for marker in MARKERS.values() if marker not in vocabulary]:
        raise UserError(f"task.scratch.vocab: {file} has no {missing[0]}. It needs {', '.join(MARKERS.values())}.")
    if repeated := [piece for piece, count in Counter(vocabulary).items() if count > 1]:
        raise UserError(f"task.scratch.vocab: {file} lists '{repeated[0]}' twice. Remove one.")
    return vocabulary


def wordpiece(words: Counter[str], settings: Scratch) -> dict[str, Any]:
    """The state of a new BERT tokeniser."""
    vocabulary = _listed(settings.vocab) if settings.vocab else _fitted(words, settings.vocab_size)
    ids = {piece: index for index, piece in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=settings.lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(MARKERS.values()))
    return {"tokenizer": tokenizer.to_str(), "markers": MARKERS}
