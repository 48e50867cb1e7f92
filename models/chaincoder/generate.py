"""Generated problems, for learning tests: `python -m rayjobs.models.chaincoder.generate FOLDER`.

A problem is a family, a test and a change. The statement gives those three. Only the examples show how the input is
laid out and how yes and no are spelled. A hash of the three picks the split, so no program is in two splits.
"""

import argparse
import json
import operator
import random
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from rayjobs.models.chaincoder.families import FAMILIES

EXAMPLES = 12
LARGEST_CONSTANT = 19

# Words, code, meaning and, for a test, the largest constant. `>=` is left out, since `>= 6` would repeat `> 5`.
TESTS: list[tuple[str, str, Callable[[int, int], bool], int]] = [
    ("greater than", "> {}", operator.gt, LARGEST_CONSTANT),
    ("less than", "< {}", operator.lt, LARGEST_CONSTANT),
    ("divisible by", "% {} == 0", lambda x, k: x % k == 0, 9),
    ("not divisible by", "% {} != 0", lambda x, k: x % k != 0, 9),
]
CHANGES: list[tuple[str, str, Callable[[int, int], int]]] = [
    ("add", "+", operator.add),
    ("subtract", "-", operator.sub),
    ("multiply by", "*", operator.mul),
    ("reduce modulo", "%", operator.mod),
]
_ONE_LINE = ["a = list(map(int, input().split()))", "a = [int(x) for x in input().split()]"]
LAYOUTS: list[tuple[Callable[[list[str]], str], list[str]]] = [
    (" ".join, _ONE_LINE),
    (lambda a: f"{len(a)}\n{' '.join(a)}", [f"n = int(input())|{line}" for line in _ONE_LINE]),
    (
        lambda a: "\n".join([str(len(a)), *a]),
        ["n = int(input())|a = [int(input()) for i in range(n)]", "a = list(map(int, open(0)))[1:]"],
    ),
]
ANSWERS = [("NO", "YES"), ("No", "Yes")]


def _program(template: str, test: str, change: str, answers: Sequence[str]) -> str:
    # A marker holds a name, an item or something that ends in a bracket, so `>` within one does not close it.
    template = re.sub(r"T<(\w|\w\[\w\]|abs\(.*?\)|\(.*?\))>", rf"\1 {test}", template)
    template = re.sub(r"C<(\w|\w\[\w\]|.*?\))>", rf"\1 {change}", template)
    template = template.replace("YES", repr(answers[1])).replace("NO", repr(answers[0]))
    return "".join(re.sub("^>+", lambda marks: "    " * len(marks[0]), line) + "\n" for line in template.split("|"))


def _printed(answer: Any, answers: Sequence[str]) -> str:
    if isinstance(answer, bool):
        return answers[answer]
    return " ".join(map(str, answer)) if isinstance(answer, list) else str(answer)


def _problem(name: str, split: str, rng: random.Random) -> dict[str, Any]:
    family = FAMILIES[name]
    while True:
        test_words, test_code, test, largest = rng.choice(TESTS)
        change_words, change_code, change = rng.choice(CHANGES)
        k, m = rng.randint(2, largest), rng.randint(2, LARGEST_CONSTANT)
        question = family.statement.format(test=f"{test_words} {k}", change=f"{change_words} {m}")
        if {0: "test", 1: "valid"}.get(zlib.crc32(question.encode()) % 10, "train") != split:
            continue
        values: list[Any]
        if family.largest:
            values = rng.sample(range(1, family.largest + 1), EXAMPLES)
            inputs, openings = list(map(str, values)), ["n = int(input())"]
        else:
            values = [rng.choices(range(25), k=rng.randint(3, 6)) for _ in range(EXAMPLES)]
            lay_out, openings = rng.choice(LAYOUTS)
            inputs = [lay_out(list(map(str, each))) for each in values]
        answers = rng.choice(ANSWERS)
        rules = (lambda x, test=test, k=k: test(x, k)), (lambda x, change=change, m=m: change(x, m))
        outputs = [_printed(family.answer(value, *rules), answers) for value in values]
        # Where nearly all outputs are alike, a wrong program would pass.
        if max(map(outputs.count, outputs)) > EXAMPLES * 7 // 12:
            continue
        templates = [f"{opening}|{body}" for opening in openings for body in (family.long, family.short)]
        return {
            "family": name,
            "question": question,
            "solutions": [_program(each, test_code.format(k), f"{change_code} {m}", answers) for each in templates],
            "input_output": {"inputs": [f"{each}\n" for each in inputs], "outputs": [f"{each}\n" for each in outputs]},
        }


def problems(split: str, count: int, families: Sequence[str] = tuple(FAMILIES)) -> Iterator[dict[str, Any]]:
    """Rows in the APPS layout, from each family in turn. They are the same on every call."""
    rng = random.Random(split)
    return (_problem(name, split, rng) for name in islice(cycle(families), count))


def write_problems(folder: Path, counts: dict[str, int], families: Sequence[str] = tuple(FAMILIES)) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        with open(folder / f"{split}.jsonl", "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in problems(split, count, families))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write generated problems as train.jsonl, valid.jsonl and test.jsonl.")
    parser.add_argument("folder", type=Path)
    write_problems(parser.parse_args().folder, {"train": 12_000, "valid": 240, "test": 480})
