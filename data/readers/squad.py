"""Questions about passages, from SQuAD JSON (1.1 and 2.0), MRQA JSON Lines, or a table with one question per row."""

import json
from collections.abc import Iterator
from typing import Any

from rayjobs import storage
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Row, Skipped
from rayjobs.data.readers.json_lines import JsonLines, is_unicode, load_json
from rayjobs.data.readers.opening import plain_name, read_whole
from rayjobs.data.readers.tables import Table, TableSource
from rayjobs.errors import UserError

FIELDS = ("question", "context", "id", "answers", "answer", "answer_start", "is_impossible")
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "none", ""), False),
}


class Questions(Reader):
    """One record per question: `id`, `question` and `context`, and where it is labelled, `answers` and `span`.

    `answers` holds the texts that count as right, and is empty for an unanswerable question. `span` is the range of
    characters of the first answer that is where it says it is, or None if none is.
    """

    def __init__(self, files: list[str], source: TableSource) -> None:
        super().__init__(files)
        self.source = source

    def _rows(self, file: str) -> Reader | None:
        """The reader of a file that is not one SQuAD document."""
        if not self.source.format and plain_name(file).endswith(".json"):
            return None
        if self.source.format_of(file) == "jsonl" and not self.source.columns:
            return JsonLines([file])
        return Table([file], self.source, FIELDS[:2], FIELDS[2:])

    def pieces(self) -> list[Piece]:
        pieces = []
        for file in self.files:
            reader = self._rows(file)
            pieces += reader.pieces() if reader else [Piece(file, storage.info(file).size)]
        return pieces

    def read(self, piece: Piece) -> Iterator[Item]:
        reader = self._rows(piece.file)
        if reader is None:
            yield from enumerate(_document(piece.file, f"sources.{self.source.name}"), 1)
            return
        for number, item in reader.read(piece):
            if not isinstance(item, dict):
                yield number, item
            elif "qas" in item:
                yield from ((number, question) for question in _paragraph(item, "the line"))
            elif list(item) != ["header"]:  # MRQA's first line describes the file
                yield number, _question(item, item.get("context"))


def _document(file: str, key: str) -> Iterator[Row | Skipped | Malformed]:
    try:
        document = load_json(read_whole(file).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise UserError(f"{file}:{line}: byte {byte:#04x} is not UTF-8; save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        hint = f" If it is JSON Lines, set {key}.format=jsonl." if error.msg == "Extra data" else ""
        raise UserError(f"{file}:{error.lineno}: not valid JSON at column {error.colno} ({error.msg}).{hint}") from None
    except ValueError as error:
        raise UserError(f"{file}: {str(error).partition(';')[0]}.") from None
    if not isinstance(document, dict) or not isinstance(document.get("data"), list):
        raise UserError(f"{file} is not SQuAD JSON, which is an object with a list of articles under 'data'.")
    for index, article in enumerate(document["data"]):
        if isinstance(article, dict) and isinstance(article.get("paragraphs"), list):
            for place, paragraph in enumerate(article["paragraphs"]):
                yield from _paragraph(paragraph, f"data[{index}].paragraphs[{place}]")
        else:
            yield Malformed(f"data[{index}] has no list of 'paragraphs'")


def _paragraph(paragraph: Any, place: str) -> Iterator[Row | Skipped | Malformed]:
    if not isinstance(paragraph, dict) or not isinstance(paragraph.get("qas"), list):
        yield Malformed(f"{place} has no list of 'qas'")
        return
    if not paragraph["qas"]:
        yield Skipped("passage without questions")
    for entry in paragraph["qas"]:
        if isinstance(entry, dict):
            yield _question(entry, paragraph.get("context"))
        else:
            yield Malformed(f"{place} has an entry of 'qas' that is not an object")


def _question(entry: Row, context: Any) -> Row | Malformed:
    name = entry.get("qid", entry.get("id"))
    row = {"id": None if name is None else str(name), "question": entry.get("question"), "context": context}
    subject = f"question {name!s:.80}" if row["id"] else "it"
    for field in ("question", "context"):
        if not isinstance(row[field], str):
            return Malformed(f"{subject} has no text under '{field}'")
    if (impossible := _FLAGS.get(str(entry.get("is_impossible")).strip().lower())) is None:
        return Malformed(f"{subject} needs true or false under 'is_impossible', not {entry['is_impossible']!r:.40}")
    if impossible:
        row |= {"answers": [], "span": None}
    elif "answers" in entry or "answer" in entry:
        try:
            texts, marks = _answers(entry)
            spans = (_span(context, *mark) for mark in marks)
            row |= {"answers": [text for text in texts if text.strip()], "span": next(filter(None, spans), None)}
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            return Malformed(f"{subject} needs a 'text' and a whole number 'answer_start' for each of its answers")
    texts = [row["id"] or "", row["question"], context, *row.get("answers", ())]
    whole = all(text.isascii() for text in texts) or is_unicode(texts)
    return row if whole else Malformed(f"{subject} has a \\u escape that is half of a character")


def _answers(entry: Row) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The texts that count as right, and each marked answer as (text, start) or (text, start, end)."""
    answers = entry.get("answers")
    if "detected_answers" in entry:  # MRQA, whose spans include their last character
        found = entry["detected_answers"]
        return _listed(answers), [
            (each["text"], _whole(start), _whole(last) + 1) for each in found for start, last in each["char_spans"]
        ]
    marks: list[tuple[Any, ...]]
    if "answer" in entry:
        marks = [(entry["answer"], entry.get("answer_start"))]
    elif isinstance(answers, dict):  # as Hugging Face's tables hold them
        marks = list(zip(_listed(answers["text"]), answers["answer_start"], strict=True))
    else:
        marks = [(a, None) if isinstance(a, str) else (a["text"], a["answer_start"]) for a in _listed(answers)]
    return [text for text, _ in marks], marks


def _listed(values: Any) -> list[Any]:
    if not isinstance(values, list):
        raise TypeError(values)
    return values


def _whole(offset: Any) -> int:
    """12, 12.0 or "12". A spreadsheet's 1.219 stands for 1219, so it must not be cut to 1."""
    if not (number := float(offset)).is_integer():
        raise ValueError(offset)
    return int(number)


def _span(context: str, text: str, start: Any, end: int | None = None) -> tuple[int, int] | None:
    """Where `text` is, without white space around it. An answer with no offset is at its first occurrence."""
    start = context.find(text) if start is None or start == "" else _whole(start)
    found = context[start : start + len(text) if end is None else end]
    if start < 0 or not found.strip() or found.casefold().split() != text.casefold().split():
        return None
    return start + len(found) - len(found.lstrip()), start + len(found.rstrip())
