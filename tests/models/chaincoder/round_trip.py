"""An independent check that programs round-trip. It needs only the standard library, so any Python can run it:

PYTHONPATH=. python tests/models/chaincoder/round_trip.py [FOLDER | FILE.jsonl[.gz]]...

With no argument it checks the interpreter's standard library, tests included.
"""

import ast
import gzip
import hashlib
import json
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from rayjobs.models.chaincoder.syntax import NotAProgram, parse, to_pairs, to_source
from rayjobs.models.chaincoder.vocabulary import Vocabulary

NEVER_RENAMED = (ast.Attribute, ast.keyword, ast.alias, ast.ImportFrom, ast.MatchClass)


def f_string(node):
    """Its characters and fields in order. Where the parser cuts the text is no part of the program."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return [each for part in parts for each in (part.value if isinstance(part, ast.Constant) else [part])]


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def same_tree(first, second):
    """Whether two trees are equal but for docstrings and a one-to-one renaming of variables."""
    names = set()
    waiting = [(first, second, False)]
    while waiting:
        a, b, variable = waiting.pop()
        if type(a) is not type(b):
            return False
        if isinstance(a, list):
            if len(a) != len(b):
                return False
            waiting += [(x, y, variable) for x, y in zip(a, b, strict=True)]
        elif isinstance(a, ast.JoinedStr):
            waiting.append((f_string(a), f_string(b), False))
        elif isinstance(a, ast.FormattedValue):
            specs = [node.format_spec and f_string(node.format_spec) for node in (a, b)]
            waiting.append(([a.value, a.conversion, specs[0]], [b.value, b.conversion, specs[1]], False))
        elif isinstance(a, ast.AST):
            if not (is_docstring(a) and is_docstring(b)):
                variable = not isinstance(a, (ast.Constant, *NEVER_RENAMED))
                waiting += [(getattr(a, field), getattr(b, field), variable) for field in a._fields]
        elif variable and isinstance(a, str):
            names.add((a, b))
        elif a != b:
            return False
    return len(names) == len({a for a, _ in names}) == len({b for _, b in names})


def programs(path):
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*.py")) if "site-packages" not in file.relative_to(path).parts]
        yield from ((str(file), file.read_bytes()) for file in files)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        for number, row in enumerate(map(json.loads, lines), 1):
            sources = [row["code"]] if "code" in row else json.loads(row["solutions"])
            yield from ((f"{path}:{number}:{index}", source) for index, source in enumerate(sources))


def check(path, vocabulary):
    """Counts of outcomes, and a digest of all the ids, to compare between interpreters."""
    counts, digest = Counter(), hashlib.sha256()
    for where, source in programs(path):
        try:
            tree = parse(source)
        except NotAProgram:
            counts["does not parse"] += 1
            continue
        ids = vocabulary.encode(to_pairs(tree))
        digest.update(repr(ids).encode())
        decoded = vocabulary.decode(ids)
        outcome = "same" if same_tree(tree, decoded) else "DIFFERENT TREE"
        try:
            if not same_tree(tree, parse(to_source(decoded))):
                outcome += ", DIFFERENT SOURCE"
        except NotAProgram as error:
            outcome += f", NO SOURCE ({error})"
        counts[outcome] += 1
        if outcome != "same":
            print(where, outcome)
    return dict(counts), digest.hexdigest()[:12]


if __name__ == "__main__":
    for argument in sys.argv[1:] or [sysconfig.get_path("stdlib")]:
        print(sys.version.split()[0], argument, *check(Path(argument), Vocabulary()))
