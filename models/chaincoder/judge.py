"""Running programs on examples: the four rates, n@k, and the checking and growing of training data."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from enum import IntEnum

from rayjobs.models.chaincoder.sandbox import sandboxed, stripped
from rayjobs.models.chaincoder.settings import Limits

Examples = Sequence[tuple[str, str]]
TRIES_PER_EXAMPLE = 6


class Grade(IntEnum):
    """How far a program got. Each grade includes those before it."""

    PARSES = 1
    RUNS = 2
    """It ends without error on every shown example."""
    PASSES_SHOWN = 3
    PASSES_ALL = 4


def grade(source: str, shown: Examples, hidden: Examples, limits: Limits) -> Grade:
    with sandboxed(source, limits) as run:
        right = True
        for given, wanted in shown:
            outcome = run(given)
            if outcome.status != "ok":
                return Grade.PARSES
            right &= outcome.passes(wanted)
        if not right:
            return Grade.RUNS
        return Grade.PASSES_ALL if all(run(given).passes(wanted) for given, wanted in hidden) else Grade.PASSES_SHOWN


def passes(source: str, examples: Examples, limits: Limits) -> bool:
    return grade(source, [], examples, limits) == Grade.PASSES_ALL


def grade_all(
    sources: Sequence[str], shown: Examples, hidden: Examples, limits: Limits, threads: int = 1
) -> dict[str, Grade]:
    """Each distinct program's grade, the most often drawn first, and otherwise in order."""
    distinct = [source for source, _ in Counter(sources).most_common()]
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(distinct, pool.map(lambda each: grade(each, shown, hidden, limits), distinct), strict=True))


def submitted(grades: dict[str, Grade], n: int) -> list[str]:
    """The first `n` programs that pass the shown examples. The hidden ones play no part in the choice."""
    return [source for source, reached in grades.items() if reached >= Grade.PASSES_SHOWN][:n]


def _similar(given: str, others: Sequence[str], rng: random.Random) -> str:
    """An input of the same shape: numbers move within the range that their line has shown, and letters are shuffled."""
    lines = [line.split() for line in given.splitlines()]
    seen = [other.splitlines() for other in others]
    # A number that may count what follows it has to stay.
    counts = {len(lines) - 1, *map(len, lines[1:]), *(len(word) for line in lines[1:] for word in line)}
    for index, line in enumerate(lines):
        words = " ".join(other[index] for other in seen if index < len(other)).split()
        numbers = [int(word) for word in words if re.fullmatch(r"-?[0-9]{1,30}", word)]
        for at, word in enumerate(line):
            if word.isalpha():
                line[at] = "".join(rng.sample(word, len(word)))
            elif re.fullmatch(r"-?[0-9]{1,30}", word) and not (index == 0 and len(lines) > 1 and int(word) in counts):
                line[at] = str(rng.randint(min(numbers), max(numbers)))
    return "".join(" ".join(line) + "\n" for line in lines)


def more_examples(
    solutions: Sequence[str], examples: Examples, count: int, limits: Limits, rng: random.Random
) -> list[tuple[str, str]]:
    """Up to `count` new examples on which the first two solutions agree, with the rarest outputs first.

    Preferring rare outputs balances yes against no.
    """
    inputs = [given for given, _ in examples]
    similar = dict.fromkeys(_similar(rng.choice(inputs), inputs, rng) for _ in range(count * TRIES_PER_EXAMPLE))
    found = []
    with ExitStack() as stack:
        first, *others = (stack.enter_context(sandboxed(source, limits)) for source in solutions[:2])
        for given in (each for each in similar if each not in inputs):
            outcome = first(given)
            if outcome.status == "ok" and all(run(given).passes(outcome.output) for run in others):
                found.append((given, outcome.output))
    uses = Counter(stripped(wanted) for _, wanted in examples)
    chosen: list[tuple[str, str]] = []
    while found and len(chosen) < count:
        chosen.append(min(found, key=lambda example: uses[stripped(example[1])]))
        found.remove(chosen[-1])
        uses[stripped(chosen[-1][1])] += 1
    return chosen
