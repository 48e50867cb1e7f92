"""Demo data that every Python has: the language reference, and the standard library's docstrings."""

import ast
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

DOCSTRING_MODULES = 60


def _sentences(texts: Iterable[str]) -> list[str]:
    """Each sentence of prose once, so that no held-out one is also trained on, with punctuation split off."""
    found: dict[str, None] = {}
    for paragraph in (each for text in texts for each in re.split(r"\n\s*\n", text)):
        for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(paragraph.split())):
            words = re.findall(r"\w+|[^\w\s\"*`]", sentence.lower())
            if 5 <= len(words) <= 60 and sum(map(str.isalpha, words)) > 0.7 * len(words):
                found[" ".join(words)] = None
    return list(found)


def _docstrings() -> Iterator[str]:
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:DOCSTRING_MODULES]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                yield ast.get_docstring(node) or ""


def write_data(folder: Path) -> None:
    reference = _sentences(topics.values())
    known = set(reference)
    files = {
        "corpora/reference.train.txt": [each for index, each in enumerate(reference) if index % 20 > 2],
        "corpora/reference.valid.txt": [each for index, each in enumerate(reference) if index % 20 < 2],
        "corpora/reference.test.txt": reference[2::20],
        "corpora/docstrings.txt": [each for each in _sentences(_docstrings()) if each not in known],
        "predict.txt": ["the object is returned .", "returned the . is object"],
    }
    (folder / "corpora").mkdir()
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
