"""Forks: a new run that goes on from another's checkpoint, with its optimiser and data position, under new settings.

The new settings are stored as `changes` to the parent's, so training the fork's config from scratch repeats it.
"""

import os
from typing import Any

from rayjobs import checkpoints, locating, runs, storage
from rayjobs.checkpoints import Checkpoint
from rayjobs.config.document import Document, plain
from rayjobs.config.loading import with_values
from rayjobs.config.schema import CHANGEABLE, Config
from rayjobs.config.stages import Stages
from rayjobs.errors import UserError


def _changeable(values: dict[str, Any]) -> dict[str, Any]:
    """The settings that may change in mid-run, from a config's plain values."""
    optimizer = values["optimizer"]
    found = {f"optimizer.{key}": optimizer[key] for key in ("lr", "clip")}
    found |= {
        f"optimizer.each.{name}.{key}": own[key] for name, own in optimizer["each"].items() for key in ("lr", "clip")
    }
    found |= {f"sources.{name}.ratio": source["ratio"] for name, source in values["sources"].items()}
    return found | {"schedule": values["schedule"], "curriculum": values["curriculum"]}


def forked_config(config: Config, parent: locating.Located, step: int | None) -> Config:
    """The parent's settings, changed at `step` to those of `config`. Without a step, `parent` is a fork that is being
    resumed, and the step is the one that it was made at."""
    stored = plain(Document.read(runs.CONFIG, storage.read(f"{parent.run}/{runs.CONFIG}")).values)
    if step is None and not stored["changes"]:
        raise UserError(f"{parent.run} holds a run that is no fork. Choose another --out.")
    step = stored["changes"][-1]["step"] if step is None else step
    experiment = runs.read_experiment(parent.run) or {}
    if list(stored["sources"]) != list(config.sources):
        raise UserError(
            f"a fork keeps its parent's sources: {', '.join(stored['sources'])}. Use init_from for new data."
        )
    earlier = [change for change in stored["changes"] if change["step"] < step]
    # A new mix would otherwise turn the same epochs into another number of steps.
    same_epochs = config.train.epochs and stored["train"]["epochs"] in (None, config.train.epochs)
    length = {"train.steps": experiment["steps"]} if same_epochs else {}
    base = with_values(config, _changeable(stored) | length | {"changes": earlier})
    before, wanted = (_changeable(Stages(each).at(step).model_dump(mode="json")) for each in (base, config))
    change = {"step": step, "set": {key: value for key, value in wanted.items() if before.get(key) != value}}
    remedy = f"A fork can change {CHANGEABLE}. For anything else, use init_from."
    runs.refuse_changes(parent.run, experiment["settings"], runs.settings_of(base), ("changes",), remedy, config=base)
    return with_values(base, {"changes": [*earlier, change]})


def copy_run(parent: locating.Located, out: str, config: Config) -> None:
    """Give `out` the parent's checkpoint, its bests and its history so far. A copy that is cut short is
    marked as such, and is made again."""
    checkpoint = Checkpoint.open(parent.checkpoint)
    if "position" not in checkpoint.contents:
        raise UserError(f"{parent.checkpoint} is an export, which has no optimiser state. Use init_from.")
    progress = checkpoint.contents["progress"]
    experiment = (runs.read_experiment(parent.run) or {}) | {"settings": runs.settings_of(config)}
    runs.write_experiment(out, experiment | {"copying": True})
    runs.write_config(out, config)
    for name, size in checkpoint.contents["history"].items():
        if os.path.islink(f"{parent.run}/{name}"):
            raise UserError(f"{parent.run}/{name} is a link, which may lead to any file. Put a copy in its place.")
        storage.write(f"{out}/{name}", storage.read(f"{parent.run}/{name}")[:size])
    for step in sorted({progress["step"], *(best["step"] for best in progress["bests"].values())}):
        source = Checkpoint.open(f"{parent.run}/{checkpoints.name_of(step)}")
        files = {name: source.read(name) for name in source.contents["files"]}
        checkpoints.publish(f"{out}/{checkpoints.name_of(step)}", files, source.contents)
    runs.update_summary(
        out, {"status": "stopped", "step": progress["step"], "best": progress["bests"].get(progress["phase"])}
    )
    runs.write_experiment(out, experiment)


def is_copied(out: str) -> bool:
    experiment = runs.read_experiment(out)
    return experiment is not None and not experiment.get("copying")


def fork_into(out: str, run: str, config: Config) -> Config:
    """Set `out` up as a fork of a run's last checkpoint, or of a given one. Returns the fork's config."""
    if is_copied(out):
        return forked_config(config, locating.Located(out, ""), None)
    parent = locating.locate(run, "last")
    config = forked_config(config, parent, Checkpoint.open(parent.checkpoint).contents["progress"]["step"])
    copy_run(parent, out, config)
    return config
