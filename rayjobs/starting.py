"""From a config to a `Job`: prepare the data, and set up the run's folder or check that it can be resumed."""

import os
from typing import Any

from rayjobs import checkpoints, locating, runs, uploads, workloads
from rayjobs.config.schema import Config
from rayjobs.config.stages import Stages
from rayjobs.data.portions import Mapper
from rayjobs.data.store import Store
from rayjobs.engine.engine import knob_values
from rayjobs.engine.guards import refuse_misspelt
from rayjobs.engine.optimizers import optimizer_class
from rayjobs.engine.scoring import Score
from rayjobs.errors import UserError
from rayjobs.job import Job, run_length
from rayjobs.preparation import Preparation

IN_DRIVER_BYTES = 24 << 20
"""Less raw data than this is prepared sooner than Ray Data could start its workers."""

Prepared = tuple[dict[str, Any], dict[str, Store], dict[str, Store]]
"""The task's state, and the training and validation records."""


def cache_folder(config: Config, shared_with: str | None = None) -> str:
    """Where prepared data goes. Workers on other machines can only see what lies beside the output."""
    return uploads.lasting(config.cache or f"{os.path.dirname(shared_with) if shared_with else config.folder}/.rayjobs")


def checked_preparation(config: Config, cache: str) -> Preparation:
    """Find every mistake that shows without reading the data."""
    preparation = Preparation(config, cache)
    refuse_misspelt(preparation.task)
    for split in ("train", "valid", "test"):
        for name in config.sources:
            preparation.reader(name, split)
    for settings in (config.optimizer, *config.optimizer.each.values()):
        optimizer_class(settings)
    for stage in Stages(config).configs:
        knob_values(stage.curriculum, workloads.make_task(stage), 0, 0)
    Score.of(config, preparation.task, [phase for phase in preparation.task.phases() if phase.share][-1], last=True)
    return preparation


def prepare(preparation: Preparation, mapper: Mapper, state: dict[str, Any] | None = None) -> Prepared:
    if max(preparation.raw_bytes("train"), preparation.raw_bytes("valid")) > IN_DRIVER_BYTES:
        preparation.mapper = mapper
    parent = preparation.config.init_from.run
    inherited = runs.read_state(locating.locate(parent).run) if parent and state is None else None
    try:
        state = preparation.fit(inherited) if state is None else state
        return state, preparation.stores("train", state), preparation.stores("valid", state)
    except OSError as error:
        if preparation.cache not in str(error):
            raise
        raise UserError(
            f"cannot write to {preparation.cache}: {error.strerror or error}. Set cache to another folder."
        ) from None


def resumable_state(config: Config, out: str) -> dict[str, Any] | None:
    """The fitted state of the run in `out`, which must be this experiment. None where a run can start afresh."""
    experiment = runs.read_experiment(out)
    if experiment and "state" not in experiment:
        raise UserError(f"{out} holds a sweep. Resume it with `rayjobs tune`, or choose another --out.")
    if not experiment or not (checkpoints.published(out) or runs.read_summary(out).get("checkpoint")):
        return None
    # Until something has been scored, the score may still be chosen.
    free = () if runs.read_summary(out).get("best") else ("train.metric", "train.mode")
    runs.refuse_changes(out, experiment["settings"], runs.settings_of(config), free, config=config)
    return experiment["state"]


def data_of(prepared: Prepared) -> dict[str, str]:
    """What identifies the records, in a form that `refuse_changes` can show."""
    splits = zip(("train", "valid"), prepared[1:], strict=True)
    return {
        f"sources.{name}.{split}": f"{store.records:,} records (content {store.fingerprint[:16]})"
        for split, stores in splits
        for name, store in stores.items()
    }


def open_run(config: Config, out: str, prepared: Prepared, *, resuming: bool) -> tuple[Job, list[str]]:
    """The job, and what to tell the user about it."""
    state, train, valid = prepared
    steps, notices, parent = run_length(config, train), [], None
    if valid and config.main.name not in valid and not config.train.metric:
        remedy = f"Give it valid files or a holdout, or set train.metric={next(iter(valid))}/loss"
        raise UserError(
            f"the score comes from the main source, {config.main.name}, which has nothing to validate on. {remedy}."
        )
    if resuming:
        experiment = runs.read_experiment(out) or {}
        runs.refuse_changes(out, experiment["data"], data_of(prepared))
        if steps < experiment["steps"]:
            raise UserError(
                f"{out} was started for {experiment['steps']:,} steps, and cannot be shortened to {steps:,}. "
                "Choose another --out."
            )
        if steps > experiment["steps"]:
            notices.append(
                f"extending from {experiment['steps']:,} to {steps:,} steps: from here on, "
                "the learning rate follows the longer run's schedule"
            )
    elif config.init_from.run:
        parent = locating.locate(config.init_from.run).checkpoint
    runs.write_experiment(
        out,
        {
            "settings": runs.settings_of(config),
            "data": data_of(prepared),
            "steps": steps,
            "valid": {name: os.path.basename(store.folder) for name, store in valid.items()},
            "state": state,
        },
    )
    runs.write_config(out, config)
    locating.mark_as_mine(out)
    blank: dict[str, Any] = {"step": 0, "best": None, "sources": {}, "restarts": 0}
    runs.update_summary(
        out,
        blank
        | runs.read_summary(out)
        | {
            "status": "running",
            "steps": steps,
            "error": None,
            "stuck": None,
            "resources": config.resources.model_dump(mode="json"),
        },
    )
    return Job(config, out, train, valid, steps, parent), notices
