"""Pre-training on code, fine-tuning on problems under the `io` and `code` knobs, and n@k."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.readers.base import Reader
from rayjobs.data.records import Encoded, Records
from rayjobs.data.sources import Split
from rayjobs.data.vocabulary import Vocabulary as Words
from rayjobs.errors import UserError
from rayjobs.models.chaincoder import batches, examples, judge, sandbox, settings
from rayjobs.models.chaincoder.description import feature_size
from rayjobs.models.chaincoder.encoding import Encoding, survey
from rayjobs.models.chaincoder.judge import Grade
from rayjobs.models.chaincoder.network import ChainCoder, ProblemEncoder, ProgramDecoder, Prompt
from rayjobs.models.chaincoder.readers import Problems, PythonFiles, problem_of
from rayjobs.models.chaincoder.syntax import NotAProgram, to_source
from rayjobs.models.chaincoder.vocabulary import ALIGN, BOS, EOS, PAD, Vocabulary
from rayjobs.models.layers.decoding import sample
from rayjobs.models.layers.output_loss import output_loss, token_scores
from rayjobs.task import Lane, Task, device_of, to_device

log = logging.getLogger(__name__)
PREDICTED_AT_ONCE = 16


class Batch(NamedTuple):
    prompt: Prompt | None
    """None for code alone."""
    targets: batches.Targets
    records: Records


class ChainCoderTask(Task[settings.Settings, settings.Source]):
    Settings = settings.Settings
    Source = settings.Source
    knobs = ("io", "code")
    init_part = "decoder"

    def __init__(self, settings: settings.Settings, sources: Mapping[str, settings.Source]) -> None:
        super().__init__(settings, sources)
        self.has_problems = any(source.kind == "problems" for source in sources.values())
        self.solved = f"{settings.sampling.n}@{settings.sampling.k}"
        self.any_solved = f"pass@{settings.sampling.k}"
        self.modes = dict.fromkeys([self.solved, self.any_solved, *(grade.name.lower() for grade in Grade)], "max")

    def reader(self, files: Files, source: settings.Source, split: Split) -> Reader:
        return PythonFiles(files.all(), source.name) if source.kind == "code" else Problems(files.all(), source)

    def encoding(self) -> Any:
        read = {"positions", "vocab_size", "min_count", "max_example_pairs", "max_program_pairs", "description"}
        if any(source.verify or source.extra_examples for source in self.sources.values()):
            read.add("limits")
        return self.settings.model_dump(mode="json", include=read)

    def survey(self, block: Block[settings.Source]) -> Counter[Any]:
        return survey(block, self.settings)

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        settings, description = self.settings, self.settings.description
        kinds: dict[str, Counter[str]] = {"frame": Counter(), "content": Counter(), "word": Counter()}
        for each in counts.values():
            for (kind, text), count in each.items():
                kinds[kind][text] += count
        fitted = Vocabulary.fit(
            kinds["content"], kinds["frame"], size=settings.vocab_size, min_count=settings.min_count
        )
        state: dict[str, Any] = {"vocabulary": fitted.state()}
        if self.has_problems and description.type == "words":
            state["words"] = Words.fit(kinds["word"], description.vocab).state()
        elif self.has_problems and description.type == "pretrained":
            state["features"] = feature_size(description.model)
        return state

    def inherit(self, fitted: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
        return {key: value if key == "features" else parent.get(key, value) for key, value in fitted.items()}

    @cached_property
    def coder(self) -> Encoding:
        return Encoding(self.settings, self.state)

    def encode(self, block: Block[settings.Source]) -> Encoded:
        return list(self.coder.code(block) if block.source.kind == "code" else self.coder.problems(block))

    def lengths(self, records: Records, source: settings.Source) -> np.ndarray:
        """The mean length of a record's programs."""
        return records.lengths("programs") // records.lengths("programs_sizes")

    def build_model(self) -> ChainCoder:
        vocabulary, words = self.coder.vocabulary, self.coder.words
        decoder = ProgramDecoder(self.settings, len(vocabulary))
        if not self.has_problems:
            return ChainCoder(None, decoder)
        description = len(words) if words else self.state.get("features", 0)
        return ChainCoder(ProblemEncoder(self.settings, vocabulary.first_frame + examples.FRAMES, description), decoder)

    def snap(self, knob: str, value: float, amplitude: float | None) -> float:
        return batches.snap(knob, value, amplitude)

    def collate(self, records: Records, lane: Lane[settings.Source]) -> Batch:
        settings, prompt = self.settings, None
        programs = batches.parts(records, "programs")
        if lane.source.kind == "problems" and lane.split == "train":
            io, code = (
                int(lane.knobs.get("io", settings.sampling.shown)),
                int(lane.knobs.get("code", settings.programs)),
            )
            if io > settings.positions:
                raise UserError(f"curriculum.io reaches {io} examples, and task.positions is {settings.positions}.")
            drawn = [batches.draw(each, io, lane.rng) for each in batches.parts(records, "examples")]
            programs = [batches.draw(each, code, lane.rng) for each in programs]
            prompt = batches.prompt_of(records, drawn, settings, self.coder.vocabulary.first_frame)
        elif lane.source.kind == "problems":
            programs = [each[: settings.programs] for each in programs]
            prompt = self._prompt(records, self._shown(records))
        return Batch(prompt, batches.targets_of(programs, coarse=settings.coarse), records)

    def _shown(self, records: Records) -> np.ndarray:
        """How many of each problem's examples evaluation shows. At least half stay hidden."""
        most = np.minimum(records.lengths("examples_sizes"), records.lengths("inputs") // 2)
        return np.minimum(most, self.settings.sampling.shown)

    def _prompt(self, records: Records, shown: np.ndarray) -> Prompt:
        """Each problem's first examples, repeated in turn where it shows too few."""
        chosen = [
            [each[index % count] for index in range(self.settings.sampling.shown)]
            for each, count in zip(batches.parts(records, "examples"), shown, strict=True)
        ]
        return batches.prompt_of(records, chosen, self.settings, self.coder.vocabulary.first_frame)

    def count(self, records: Records, batch: Batch) -> float:
        return len(batch.targets.outputs)

    def _scored(self, model: ChainCoder, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs, outputs, layout, readers = batch.targets
        return model(batch.prompt, inputs, layout, readers), model.decoder.embedding.weight, model.decoder.bias, outputs

    def loss(self, model: ChainCoder, batch: Batch, lane: Lane[settings.Source]) -> Tensor:
        if batch.prompt is not None:
            problems = batch.prompt.layout.rows
            lane.log("examples_per_problem", batch.prompt.columns.shape[1] * problems, problems)
            lane.log("programs_per_problem", batch.targets.layout.rows, problems)
        return output_loss(*self._scored(model, batch))

    def _programs(self, model: ChainCoder, prompt: Prompt, records: Records) -> list[list[str]]:
        """Each problem's k programs, the greedy one first, less those that do not decode and parse."""
        k, limit = self.settings.sampling.k, self.coder.longest
        assert model.encoder
        # A problem's draws come from its own seed, so that no score depends on the batches or the workers.
        uniform = [np.random.default_rng(seed).random((k, limit), np.float32) for seed in records.array("seed")]
        rows = sample(
            model.decoder.step,
            model.decoder.stack.start(model.encoder(prompt)),
            prompt.order.new_full((len(records),), BOS),
            eos=EOS,
            max_length=limit,
            temperature=[0.0] + [self.settings.sampling.temperature] * (k - 1),
            samples=k,
            banned=(PAD, BOS, ALIGN),
            uniform=torch.from_numpy(np.concatenate(uniform).T),
        )
        sources: dict[tuple[int, ...], str | None] = {}
        for ids in set(map(tuple, rows)):
            try:
                sources[ids] = to_source(self.coder.vocabulary.decode([*ids, EOS]))
            except NotAProgram:
                sources[ids] = None
        decoded = [sources[tuple(ids)] for ids in rows]
        return [[each for each in decoded[at : at + k] if each is not None] for at in range(0, len(rows), k)]

    def evaluate(self, model: ChainCoder, batch: Batch, lane: Lane[settings.Source]) -> Mapping[str, Any]:
        losses, hits = token_scores(*self._scored(model, batch))
        sampling, records = self.settings.sampling, batch.records
        totals: dict[str, Any] = {"loss": losses.double().sum(), "accuracy": hits.sum()}
        if batch.prompt is None or not (lane.final or sampling.in_training):
            return totals
        drawn = self._programs(model, batch.prompt, records)
        totals |= {"problems": len(records), "parses": sum(map(len, drawn))}
        if reason := sandbox.unavailable():
            return totals | {"not_run": [reason]}
        tally: Counter[str] = Counter()
        problems = zip(drawn, self._shown(records), records.values("inputs"), records.values("outputs"), strict=True)
        for sources, count, inputs, outputs in problems:
            tests = list(zip(inputs, outputs, strict=True))
            shown, hidden = tests[:count], tests[count:][: sampling.hidden]
            grades = judge.grade_all(sources, shown, hidden, self.settings.limits, torch.get_num_threads())
            for grade in list(Grade)[1:]:
                tally[grade.name.lower()] += sum(grades[source] >= grade for source in sources)
            tally[self.solved] += any(grades[each] == Grade.PASSES_ALL for each in judge.submitted(grades, sampling.n))
            tally[self.any_solved] += Grade.PASSES_ALL in grades.values()
        return totals | tally

    def metrics(self, totals: dict[str, Any], source: settings.Source) -> Mapping[str, Any]:
        tokens, loss = totals["count"], totals["loss"] / totals["count"]
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "accuracy": totals["accuracy"] / tokens}
        metrics["tokens"] = tokens
        if "problems" not in totals:
            return metrics
        problems = metrics["problems"] = totals["problems"]
        if "not_run" in totals:
            log.warning(
                "No program was run, so %s and the pass rates are left out. %s", self.solved, totals["not_run"][0]
            )
        for name in ["parses"] if "not_run" in totals else self.modes:
            metrics[name] = totals[name] / problems / (1 if "@" in name else self.settings.sampling.k)
        return metrics

    def predict(self, model: ChainCoder, block: Block[settings.Source]) -> list[Any]:
        if block.source.kind == "code":
            raise UserError("predict writes programs for problems. Fine-tune this run on a source of problems first.")
        if reason := sandbox.unavailable():
            log.warning("No program was run, so the examples did not help to choose one. %s", reason)
        results: list[Any] = [None] * len(block.rows)
        encoded = {}
        for row, raw in enumerate(block.rows):
            try:
                problem = problem_of(raw)
            except ValueError as error:
                block.malformed(row, str(error))
                continue
            record = self.coder.prompt(problem.question, problem.examples, Counter())
            if not len(record["examples_sizes"]):
                record = self.coder.prompt(problem.question, [("", "")], Counter())
            encoded[row] = record, problem.examples
        rows = list(encoded)
        for some in (rows[at : at + PREDICTED_AT_ONCE] for at in range(0, len(rows), PREDICTED_AT_ONCE)):
            records = Records.of([encoded[row][0] for row in some])
            prompt = to_device(self._prompt(records, records.lengths("examples_sizes")), device_of(model))
            for row, sources in zip(some, self._programs(model, prompt, records), strict=True):
                results[row] = self._chosen(sources, encoded[row][1])
        return results

    def _chosen(self, sources: list[str], given: judge.Examples) -> dict[str, Any]:
        """The distinct programs, with those that pass the given examples first. `passes` is None where none was run."""
        passes: dict[str, bool | None] = {source: None for source, _ in Counter(sources).most_common()}
        if given and not sandbox.unavailable():
            # As hidden examples, since those are run only up to the first that fails.
            grades = judge.grade_all(sources, [], given, self.settings.limits, torch.get_num_threads())
            passes = {source: grade == Grade.PASSES_ALL for source, grade in grades.items()}
        ranked = [
            {"program": each, "passes": passes[each]} for each in sorted(passes, key=lambda each: not passes[each])
        ]
        return (ranked[0] if ranked else {"program": None, "passes": None}) | {"others": ranked[1:]}


TASK = ChainCoderTask
