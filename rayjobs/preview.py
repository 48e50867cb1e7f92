"""`check`: what a config would train on, without training."""

import json
import math
from itertools import islice
from typing import Any

import numpy as np

from rayjobs import starting
from rayjobs.config.loading import with_values
from rayjobs.config.schema import Config
from rayjobs.config.stages import Stages
from rayjobs.data.blocks import Notes, good_rows
from rayjobs.data.curves import Curve
from rayjobs.data.planner import Planner
from rayjobs.data.records import Records
from rayjobs.data.store import Store, in_file_order, load_whole
from rayjobs.display import number, table
from rayjobs.engine.engine import knob_values
from rayjobs.job import make_planner, run_length
from rayjobs.preparation import Preparation, describe_note

WHOLE_BYTES = 48 << 20
SAMPLE_RECORDS = 20_000
SHOWN_RECORDS = 10
COURSE_POINTS = 10_000


def preview(config: Config) -> dict[str, Any]:
    cache = starting.cache_folder(config)
    preparation = starting.checked_preparation(config, cache)
    sampled = preparation.raw_bytes("train") > WHOLE_BYTES
    if sampled:
        limits: dict[str, float] = {
            f"sources.{name}.limit": min(source.limit or SAMPLE_RECORDS, SAMPLE_RECORDS)
            for name, source in config.sources.items()
        }
        limits |= {
            f"sources.{name}.holdout": 0.01 for name, source in config.sources.items() if (source.holdout or 0) >= 1
        }
        preparation = Preparation(with_values(config, limits), cache)
    _, train, valid = starting.prepare(preparation, map)
    steps, planner = run_length(config, train), make_planner(config, train)
    sources = {name: _counts(store) | _samples(preparation, name, store) for name, store in train.items()}
    for name, store in valid.items():
        sources[name]["valid"] = _counts(store)
    return {
        "sampled": sampled,
        "steps": steps,
        "sources": sources,
        "mix": _mix(planner, min(steps, COURSE_POINTS)),
        "curriculum": {
            name: _course(preparation, planner, name, curve, steps) for name, curve in config.curriculum.items()
        },
        "config": config.model_dump(mode="json"),
    }


def _counts(store: Store) -> dict[str, Any]:
    counts = {
        "records": store.records,
        "tokens": store.tokens,
        "skipped": store.noted("skipped"),
        "cut": store.noted("cut"),
    }
    return counts | {"notes": list(store.notes)}


def _samples(preparation: Preparation, name: str, store: Store) -> dict[str, Any]:
    """The first records as they were read, and as they were encoded."""
    if not (reader := preparation.reader(name, "train")) or not store.shards:
        return {"parsed": [], "encoded": []}
    source = preparation.config.sources[name]
    read = (row for piece in reader.pieces() for _, row in good_rows(reader.read(piece), piece, source, Notes()))
    rows = list(islice(read, min(source.limit or SHOWN_RECORDS, SHOWN_RECORDS)))
    records: Records = (
        load_whole(store) if store.bytes <= WHOLE_BYTES else in_file_order([(store.block(0), store.block(0).read())])
    )[0]
    return json.loads(
        json.dumps({"parsed": rows, "encoded": records.table.slice(0, SHOWN_RECORDS).to_pylist()}, default=_brief)
    )


def _brief(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.size <= 32 else f"array of shape {list(value.shape)}"
    return repr(value)


def _mix(planner: Planner, steps: int) -> dict[str, Any]:
    """The lanes that each source gets in the first steps."""
    ahead = planner.fork()
    plan = [[deal.source for deal in ahead.next_step()] for _ in range(min(steps, COURSE_POINTS // planner.lanes))]
    passes = {name: round(ahead.passes(name), 3) for name in ahead.orders}
    return {
        "unit": "lanes",
        "steps": len(plan),
        "batches": ahead.position.batches,
        "passes": passes,
        "plan": plan[:100],
    }


def _course(preparation: Preparation, planner: Planner, name: str, curve: Curve, steps: int) -> list[float | None]:
    """A knob's value in each step or, if its curve counts epochs, in each epoch."""
    stages, pace = Stages(preparation.config), 1.0
    if getattr(curve, "unit", "steps") == "epochs":
        epochs = preparation.config.train.epochs or 10
        pace = planner.steps_for(epochs) / epochs
    times = range(min(math.ceil(steps / pace - 1e-9), COURSE_POINTS))
    curves = (stages.at(round(time * pace)).curriculum for time in times)
    return [knob_values(each, preparation.task, time, time).get(name) for time, each in enumerate(curves)]


def _clipped(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 150 else f"{text[:147]}..."


def as_text(found: dict[str, Any]) -> str:
    config, mix = found["config"], found["mix"]
    batch = config["batch"]
    lines = [
        f"{config['task']['type']}: {found['steps']:,} steps of {batch['size']:,} {batch['unit']} in "
        f"{batch['lanes']} lane(s)"
    ]
    if found["sampled"]:
        lines.append(
            f"The data is large, so all figures are for its first {SAMPLE_RECORDS:,} records. "
            "`rayjobs prepare` reads it all."
        )
    for name, source in found["sources"].items():
        lines.append(f"\nsource {name}")
        for split, counts in (("train", source), ("valid", source.get("valid"))):
            if counts:
                lines.append(f"  {split}: {counts['records']:,} records, {counts['tokens']:,} tokens")
                lines += [f"    {describe_note(note)}" for note in counts["notes"]]
        lines += [f"  parsed:  {_clipped(row)}" for row in source["parsed"][:3]]
        lines += [f"  encoded: {_clipped(row)}" for row in source["encoded"][:1]]
    total = max(sum(mix["batches"].values()), 1)
    rows = [(name, count, f"{count / total:.1%}", mix["passes"][name]) for name, count in mix["batches"].items()]
    lines += [
        f"\nmix over {mix['steps']:,} steps (ratios count lanes)",
        table([("source", "lanes", "share", "passes"), *rows]),
    ]
    if len(rows) > 1:
        lines.append(f"first steps: {' | '.join(' '.join(step) for step in mix['plan'][:18])}")
    for name, course in found["curriculum"].items():
        unit = (
            config["curriculum"][name]["unit"] if isinstance(config["curriculum"][name], dict) else "steps"
        ).removesuffix("s")
        stride = max(len(course) // 30, 1)
        values = " ".join(number(each and round(each, 2)) for each in course[::stride])
        lines.append(f"\nknob {name}, every {f'{stride} {unit}s' if stride > 1 else unit}: {values}")
    if search := config["search"]:
        lines += ["\nsearch", *(f"  {key}: {_clipped(values)}" for key, values in search["space"].items())]
    return "\n".join(lines)
