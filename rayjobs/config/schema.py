"""The sections of a config. A task adds its own keys under `task` and under each source."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from rayjobs.config.document import plain
from rayjobs.config.search import Search
from rayjobs.config.tracking import Tracking
from rayjobs.data.curves import Curve, peak_of
from rayjobs.data.sources import Batch, Source
from rayjobs.settings import ConfigPath, Duration, Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]


CHANGEABLE = "optimizer.lr, optimizer.clip, schedule, curriculum and the sources' ratios"


def is_changeable(key: str) -> bool:
    """Whether a setting can change in mid-run, with the optimiser's state and the data's position kept."""
    return bool(
        re.match(r"(optimizer\.(each\.[^.]+\.)?(lr|clip)|schedule|curriculum|sources\.[^.]+\.ratio)(\.|$)", key)
    )


class OptimizerSettings(Settings):
    type: str = "adamw"
    """Any class in `torch.optim`, in any case."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    clip: PositiveFloat | None = None
    """The largest norm of a step's whole gradient."""
    weight_decay: NonNegativeFloat | None = None
    """By default, torch's for that optimiser."""
    decay: Literal["all", "matrices"] = "all"
    """What weight decay acts on. `matrices` spares biases and norms."""
    betas: tuple[Fraction, Fraction] | None = None
    """For the Adam family."""
    eps: NonNegativeFloat | None = None
    """For adaptive optimisers."""
    momentum: NonNegativeFloat | None = None
    """For SGD, RMSprop and Muon."""
    nesterov: bool | None = None
    """For SGD and Muon."""
    options: Annotated[dict[str, Any], BeforeValidator(plain)] = Field(default_factory=dict)
    """Any other arguments of that class."""


class Optimizer(OptimizerSettings):
    each: dict[str, OptimizerSettings] = Field(default_factory=dict)
    """Where a task has several optimisers: the settings that differ, by the optimiser's name."""

    @model_validator(mode="before")
    @classmethod
    def _each_inherits(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(each := values.get("each"), dict):
            shared = {key: value for key, value in values.items() if key != "each" and key in cls.model_fields}
            return values | {
                "each": {name: shared | own if isinstance(own, dict) else own for name, own in each.items()}
            }
        return values


class Schedule(Settings):
    type: Literal["constant", "step", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The learning rate's course after warm-up. It starts again in each phase."""
    warmup: NonNegativeFloat = 0
    """Steps of linear warm-up or, below 1, their fraction of the run."""
    floor: float = Field(default=0, ge=0, le=1)
    """The lowest rate after warm-up, as a fraction of the peak."""
    from_start: bool = False
    """linear, cosine: count the decay from step 0 and not from the end of warm-up, as BERT does."""
    width: PositiveInt | None = None
    """inverse_sqrt: the Noam schedule for this model width, whose peak is lr / sqrt(width * warmup)."""
    after: NonNegativeFloat | None = None
    """step: when the first decay comes. By default, after `every`."""
    every: PositiveFloat | None = None
    """step: the time between decays."""
    factor: PositiveFloat = 0.5
    """step: what each decay multiplies the rate by."""
    unit: Literal["steps", "epochs"] = "steps"
    """step: what `after` and `every` count."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "step" and self.every is None:
            raise ValueError("a step schedule needs `every`")
        if self.type == "inverse_sqrt" and not self.warmup:
            raise ValueError("an inverse_sqrt schedule needs `warmup`")
        return self


class Train(Settings):
    steps: NonNegativeInt | None = None
    """The run's length. 0 only evaluates."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the main source. An override of either length replaces the other."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations; by default a tenth of the run. The last step is always evaluated."""
    save_every: PositiveInt | Duration = "10m"
    """Steps between checkpoints, or a time. Every evaluation is saved too."""
    log_every: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`."""
    keep: PositiveInt = 2
    """How many of the latest checkpoints to keep, beside the best."""
    patience: PositiveInt | None = None
    """End a phase after this many evaluations in a row without a new best."""
    metric: str | dict[str, float] | None = None
    """The score: `METRIC` of the main source, `SOURCE/METRIC`, or weights for a mean. By default, the task's."""
    mode: Literal["min", "max"] | None = None
    """Which way is better, where the metric's name does not tell."""
    ema: Fraction | None = None
    """The decay of a moving average of the weights, which evaluation and export then use."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on a GPU, or scaled float16 where the card lacks it."""
    compile: bool = False
    """Train with `torch.compile`, block by block. It needs a C++ compiler, and draws other dropout masks."""
    trace: bool = False
    """Write each lane's records to `trace.jsonl`."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give the run's length as either steps or epochs")
        return self


class Data(Settings):
    memory_mb: PositiveFloat = 512
    """The most of one source that a worker holds. A larger source is streamed, in another order."""
    block_kb: PositiveFloat = 256
    """The size of the blocks that a streamed source is fetched in."""


class InitFrom(Settings):
    run: ConfigPath | None = None
    """A run, sweep, checkpoint or export whose weights to start from. `init_from: RUN` is short for this."""
    part: str | None = None
    """The submodule to load, or `all`. By default, the task's choice."""


class Resources(Settings):
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    """Worker processes per run or trial: a number, or `[min, max]`."""
    cpus: PositiveInt | None = None
    """Cores, and so threads, per worker. By default 1, but a run on this machine alone shares out all its cores."""
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """GPUs per worker; a fraction lets trials share one. By default 1 if this machine has one, and 0 on a cluster."""
    accelerator_type: str | None = None
    """A kind of GPU, by Ray's name for it."""
    restarts: NonNegativeInt = 10
    """How often lost workers are replaced, with no new checkpoint in between, before the run fails."""
    wait: Duration = "30m"
    """How long to wait for a cluster to grow or come free."""

    @property
    def worker_range(self) -> tuple[int, int]:
        return (self.workers, self.workers) if isinstance(self.workers, int) else self.workers


class Change(Settings):
    step: NonNegativeInt
    """The change holds from the step after this one."""
    set: Annotated[dict[str, Any], BeforeValidator(plain)]
    """New values by dotted key: the rate, clipping, the schedule, knobs and ratios."""

    @model_validator(mode="after")
    def _in_mid_run(self) -> Self:
        if fixed := [key for key in self.set if not is_changeable(key)]:
            raise ValueError(f"{fixed[0]} cannot change in mid-run; only {CHANGEABLE} can")
        return self


class TaskSection(Settings):
    type: str
    """A built-in workload, or `FILE.py:Class` or `module:Class` for your own."""


class Config(Settings):
    seed: NonNegativeInt = 0
    """Keys every random draw: weights, order, dropout and the search."""
    root: ConfigPath = "."
    """The folder or URI that data paths are relative to. By default, the config's folder."""
    cache: ConfigPath | None = None
    """Where prepared data goes. By default `.rayjobs` beside the config or, on a cluster, beside the output."""
    task: TaskSection
    """The task and its settings."""
    sources: dict[str, Source] = Field(min_length=1)
    """The data, by name. The first is the main source: epochs and the score refer to it."""
    batch: Batch = Field(default_factory=Batch)
    data: Data = Field(default_factory=Data)
    curriculum: dict[str, Curve] = Field(default_factory=dict)
    """A number or a curve for each of the task's knobs to turn."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    train: Train
    init_from: InitFrom = Field(default_factory=InitFrom)
    resources: Resources = Field(default_factory=Resources)
    tracking: Tracking = Field(default_factory=Tracking)
    changes: list[Change] = Field(default_factory=list)
    """Settings that change in mid-run, in order of step. Forks and population-based training write these."""
    search: Search | None = None

    _folder: str = PrivateAttr(default=".")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, source in self.sources.items():
            source.name = name
        return self

    def conflict(self) -> tuple[tuple[str, ...], str] | None:
        """The first key that disagrees with another section, and why."""
        for name in self.sources:
            if not re.fullmatch(r"[^./=]+", name):
                return ("sources", name), "a source's name cannot hold '.', '/' or '='"
        if not any(peak_of(source.ratio) for source in self.sources.values()):
            return ("sources",), "every ratio is 0, so there is nothing to train on"
        if self.train.epochs and not peak_of(self.main.ratio):
            return ("train", "epochs"), f"the main source, {self.main.name}, has ratio 0. Give train.steps"
        if (steps := [change.step for change in self.changes]) != sorted(steps):
            return ("changes",), "list them in order of step"
        if self.search and self.search.scheduler == "pbt" and not any(map(is_changeable, self.search.space)):
            return ("search", "scheduler"), f"pbt needs something in the space that it can change: {CHANGEABLE}"
        lengths = {"train.steps", "train.epochs", "train.eval_every"}
        if self.search and self.search.scheduler == "pbt" and (varied := lengths & self.search.space.keys()):
            return ("search", "scheduler"), f"a population meets at the same steps, so pbt cannot vary {min(varied)}"
        least, most = self.resources.worker_range
        if least > most:
            return ("resources", "workers"), "the minimum comes first"
        if most > 1 and 0 < (self.resources.gpus or 0) < 1:
            return ("resources", "gpus"), "the workers of one run cannot share a GPU. Give each a whole one"
        if least > self.batch.lanes:
            remedy = f"Set batch.lanes={least} or more; batch.size stays the whole step's"
            return (
                "resources",
                "workers",
            ), f"{least} workers need as many lanes, and batch.lanes is {self.batch.lanes}. {remedy}"
        return None

    @property
    def main(self) -> Source:
        return next(iter(self.sources.values()))

    @property
    def folder(self) -> str:
        """The folder of the config file, or the current one for a dict."""
        return self._folder

    def __reduce__(self) -> tuple[Any, ...]:
        # The class is made per task, so another process builds it again.
        from rayjobs.config.loading import restore
        from rayjobs.workloads import given_class

        return restore, (self.model_dump(mode="json"), self._folder, given_class(self.task.type))
