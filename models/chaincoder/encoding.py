"""From raw problems and Python files to records of ids."""

import ast
import random
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from rayjobs.data.blocks import Block
from rayjobs.data.vocabulary import Vocabulary as Words
from rayjobs.errors import UserError
from rayjobs.models.chaincoder import judge, sandbox
from rayjobs.models.chaincoder.description import pooled, spaced
from rayjobs.models.chaincoder.examples import encode_example
from rayjobs.models.chaincoder.readers import CallBased, Problem, problem_of
from rayjobs.models.chaincoder.settings import Settings, Source
from rayjobs.models.chaincoder.syntax import NotAProgram, Pairs, parse, to_pairs
from rayjobs.models.chaincoder.vocabulary import SEP, Vocabulary

Record = dict[str, Any]


def _pairs(source: str) -> Pairs | None:
    try:
        return to_pairs(parse(source))
    except NotAProgram:
        return None


def survey(block: Block[Source], settings: Settings) -> Counter[tuple[str, str]]:
    """How often each frame, accessory and word of a statement occurs."""
    counts: dict[str, Counter[str]] = {"frame": Counter(), "content": Counter(), "word": Counter()}
    for row in block.rows:
        sources = [row["code"]] if block.source.kind == "code" else []
        if block.source.kind == "problems":
            with suppress(ValueError):  # `encode` reports it
                problem = problem_of(row)
                sources, question = problem.solutions, spaced(problem.question)
                counts["word"].update((question.lower() if settings.description.vocab.lower else question).split())
        for pairs in filter(None, map(_pairs, sources)):
            counts["frame"].update(pairs.frames)
            counts["content"].update(pairs.accessories)
    return Counter({(kind, text): count for kind, each in counts.items() for text, count in each.items()})


def _joined(name: str, parts: Sequence[list[int]]) -> Record:
    """The columns that `batches.parts` reads."""
    return {
        name: np.fromiter(chain.from_iterable(parts), np.int32),
        f"{name}_sizes": np.fromiter(map(len, parts), np.int32),
    }


class Encoding:
    def __init__(self, settings: Settings, state: dict[str, Any]) -> None:
        self.settings = settings
        self.vocabulary = Vocabulary(**state["vocabulary"])
        self.words = Words(**state["words"]) if "words" in state else None
        self.longest = min(4 * settings.max_program_pairs + 5, settings.positions)
        """No target has more tokens: each of the four parts has at most one per pair."""
        self.too_long = "above task.max_program_pairs or task.positions"

    def target(self, pairs: Pairs) -> list[int] | None:
        """None if it is too long, once spelled."""
        ids = self.vocabulary.encode(pairs)
        return ids if ids[::-1].index(SEP) - 1 <= self.settings.max_program_pairs and len(ids) <= self.longest else None

    def code(self, block: Block[Source]) -> Iterator[Record]:
        """A file gives one record, or if it is long, one per run of outermost statements that fits."""
        for row, raw in enumerate(block.rows):
            try:
                body = parse(raw["code"]).body
                targets = list(self._runs(body)) if body else []
            except NotAProgram as error:
                block.skip(row, "does not parse", str(error))
                continue
            if not any(targets):
                block.skip(row, f"every statement is {self.too_long}" if body else "empty file")
            elif not all(targets):
                block.cut(row, f"statements {self.too_long}", f"{targets.count(None)} dropped")
            yield from (_joined("programs", [target]) for target in targets if target)

    def _runs(self, body: list[ast.stmt]) -> Iterator[list[int] | None]:
        target = self.target(to_pairs(ast.Module(body, [])))
        if target or len(body) == 1:
            yield target
        else:
            yield from chain(self._runs(body[: len(body) // 2]), self._runs(body[len(body) // 2 :]))

    def problems(self, block: Block[Source]) -> Iterator[Record]:
        source = block.source
        if (source.verify or source.extra_examples) and (reason := sandbox.unavailable()):
            raise UserError(f"sources.{source.name}: verify and extra_examples run programs. {reason}")
        for row, raw in enumerate(block.rows):
            try:
                problem = problem_of(raw)
            except CallBased:
                block.skip(row, "calls a function and does not read standard input")
            except ValueError as error:
                block.malformed(row, str(error))
            else:
                if record := self._problem(problem, block, row):
                    yield record

    def _problem(self, problem: Problem, block: Block[Source], row: int) -> Record | None:
        dropped: Counter[str] = Counter()
        solutions, targets = [], []
        for solution in problem.solutions:
            if (pairs := _pairs(solution)) is None:
                dropped["programs that do not parse"] += 1
            elif (target := self.target(pairs)) is None:
                dropped[f"programs {self.too_long}"] += 1
            elif block.source.verify and not judge.passes(solution, problem.examples, self.settings.limits):
                dropped["programs that fail an example"] += 1
            else:
                solutions.append(solution)
                targets.append(target)
        if not targets:
            block.skip(
                row, f"no program left after dropping {' and '.join(sorted(dropped))}" if dropped else "no program"
            )
            return None
        # Keyed by the problem, so that its shown and hidden examples are the same in every run.
        rng = random.Random(problem.question + repr(problem.examples[:1]))
        examples = list(problem.examples)
        if examples and (count := block.source.extra_examples):
            examples += judge.more_examples(solutions, examples, count, self.settings.limits, rng)
        if len(examples) < 2:
            block.skip(row, "fewer than two examples")
            return None
        rng.shuffle(examples)
        record = self.prompt(problem.question, examples, dropped)
        if not len(record["examples_sizes"]):
            block.skip(row, "every example is above task.max_example_pairs")
            return None
        for reason, count in dropped.items():
            block.cut(row, reason, f"{count} of them")
        return record | _joined("programs", targets)

    def prompt(self, question: str, examples: judge.Examples, dropped: Counter[str]) -> Record:
        """The ids of the examples that may be shown, the text of all with those first, and the statement."""
        limit, description = self.settings.max_example_pairs, self.settings.description
        ids = {example: encode_example(*example, self.vocabulary, limit) for example in examples}
        ordered = sorted(ids, key=lambda example: ids[example] is None)
        shown = list(filter(None, ids.values()))
        if len(shown) < len(ids):
            dropped["examples above task.max_example_pairs, which only test"] += len(ids) - len(shown)
        record = _joined("examples", shown) | {
            "inputs": [given for given, _ in ordered],
            "outputs": [wanted for _, wanted in ordered],
            "seed": zlib.crc32(repr([question, ordered[:1]]).encode()),
        }
        cut = False
        if description.type == "pretrained":
            record["description"], cut = pooled(question, description.model, description.max_tokens)
        elif description.type == "words" and self.words:
            words = self.words.encode([spaced(question)])[0]
            record["description"], cut = words[: description.max_tokens], len(words) > description.max_tokens
        if cut:
            dropped["statement above task.description.max_tokens"] += 1
        return record
