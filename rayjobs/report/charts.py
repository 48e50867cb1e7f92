"""What the charts show, as plain data for `page.js` to draw.

A chart has a `title`, an `x` label and `series`; perhaps also a `note`, vertical `rules`, `logx`, the `labels` of a
listed x, values that the axes must take in (`span`, `spanx`), and the `mode` of a score. A series has a `name`, `x`,
`y`, a `style` of CSS classes and perhaps a `trial`.
"""

import json
from typing import Any

import numpy as np

from rayjobs.display import number
from rayjobs.report.metrics import Columns, curve, score_of
from rayjobs.tuning.trials import Trial

Chart = dict[str, Any]

MIX_WINDOWS, MAX_OTHER_CHARTS = 16, 24


def shown(value: Any) -> str:
    """A parameter's value as YAML reads it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _group(columns: Columns, prefix: str) -> Columns:
    return {name.removeprefix(prefix): values for name, values in columns.items() if name.startswith(prefix)}


def _by_step(columns: Columns, title: str, lines: Columns, style: str = "line") -> Chart:
    steps, phases = columns["step"], columns["phase"]
    series = [
        {"name": name, "style": f"{style} c{index % 6}", **curve(steps, values)}
        for index, (name, values) in enumerate(lines.items())
    ]
    rules = [(steps[line], phases[line + 1]) for line in np.flatnonzero(phases[1:] != phases[:-1])]
    return {"title": title, "x": "step", "series": series, "rules": rules, "spanx": [0, steps[-1]]}


def _best_so_far(seconds: np.ndarray, scores: np.ndarray, mode: str) -> dict[str, Any]:
    best = (np.fmin if mode == "min" else np.fmax).accumulate(scores)
    return {"name": "best so far", "style": "line stairs best", **curve(seconds, best)}


def run_charts(columns: Columns, best: dict[str, Any] | None) -> list[Chart]:
    losses = _group(columns, "loss/")
    losses = {"loss": columns.get("loss", columns["step"] * np.nan)} | (losses if len(losses) > 1 else {})
    charts = [_by_step(columns, "Training loss", losses)]
    if not best or best["value"] is None:
        return charts
    metric, scores = best["metric"], score_of(columns, best["metric"])
    learning = _by_step(columns, f"Validation {metric}", {metric: scores}, "line dots")
    learning["series"].append({"name": "best", "style": "dots best", "x": [best["step"]], "y": [best["value"]]})
    # Each phase has a best of its own.
    phase = columns["phase"][min(np.searchsorted(columns["step"], best["step"]), len(scores) - 1)]
    scored = np.isfinite(scores) & (columns["phase"] == phase)
    record = _best_so_far(columns["seconds"][scored], scores[scored], best["mode"])
    record["style"] += " end"
    return [learning, *charts, {"title": f"Best {metric} against time", "x": "seconds", "series": [record]}]


def other_charts(columns: Columns, metric: str) -> list[Chart]:
    """The remaining metrics, unless they never move."""
    elsewhere = ("step", "seconds", "phase", "loss", "lr", "epoch", "examples", "tokens", f"valid/{metric}")
    return [
        _by_step(columns, name, {name: values}, "line dots" if name.startswith("valid/") else "line")
        for name, values in columns.items()
        if name not in elsewhere and not name.startswith(("loss/", "curriculum/", "ratio/", "batches/"))
        if np.fmin.reduce(values) < np.fmax.reduce(values)
    ][:MAX_OTHER_CHARTS]


def schedule_charts(columns: Columns) -> list[Chart]:
    """The mix, the curriculum and the learning rate, from what was logged and not from the config."""
    charts: list[Chart] = []
    steps = columns["step"]
    if batches := _group(columns, "batches/"):
        ends = np.unique(np.linspace(0, len(steps) - 1, MIX_WINDOWS + 1).round().astype(int)[1:])
        lanes = np.diff([counts[ends] for counts in batches.values()], prepend=0)  # [sources, windows]
        shares = lanes / np.maximum(lanes.sum(0), 1)
        series = [
            {"name": name, "style": f"line stairs c{index % 6}", **curve(np.r_[0, steps[ends]], np.r_[own, own[-1]])}
            for index, (name, own) in enumerate(zip(batches, shares, strict=True))
        ]
        charts.append({"title": "Mix", "note": "each source's share of the lanes", "x": "step", "series": series})
        charts[0]["span"] = [0, 1]
    for name, values in _group(columns, "curriculum/").items():
        charts.append(_by_step(columns, f"Knob {name}", {name: values}) | {"note": "at the logged steps", "span": [0]})
    if "lr" in columns:
        charts.append(_by_step(columns, "Learning rate", {"lr": columns["lr"]}) | {"span": [0]})
    return charts


def _drawn(trial: Trial, best: dict[str, Any], style: str, points: dict[str, Any]) -> dict[str, Any]:
    role = "best" if trial.id == best["id"] else trial.status
    return {"name": role, "trial": trial.id, "style": f"{style} {role}", **points}


def _value(trial: Trial, best: dict[str, Any]) -> float | None:
    """A trial that ended in an earlier phase may have been scored by another metric."""
    return trial.value if trial.best and trial.best["metric"] == best["metric"] else None


def sweep_charts(
    trials: list[Trial], curves: list[dict[str, Any]], best: dict[str, Any], rungs: list[int]
) -> list[Chart]:
    """`trials` come best first, and are drawn last first so that the best lie on top."""
    lines = [_drawn(trial, best, "line end", points) for trial, points in zip(trials, curves, strict=True)]
    ended = [trial for trial in trials[::-1] if trial.ended is not None and _value(trial, best) is not None]
    dots = [_drawn(trial, best, "dots", {"x": [trial.ended], "y": [trial.value]}) for trial in ended]
    finished = sorted((trial.ended, trial.value) for trial in ended if trial.status == "finished")
    if finished:
        finished.append((max(trial.ended or 0 for trial in ended), np.nan))
        seconds, scores = np.array(finished).T
        dots.insert(0, _best_so_far(seconds, scores, best["mode"]) | {"name": "best"})
    shared = {"mode": best["mode"]}
    return [
        shared
        | {"title": f"Validation {best['metric']}", "note": "a dot marks where a trial ended", "x": "step"}
        | {"series": lines[::-1], "rules": [(rung, "rung") for rung in rungs], "spanx": [0, *rungs]},
        shared
        | {"title": f"Best {best['metric']} against time", "note": "the line follows finished trials", "x": "seconds"}
        | {"series": dots, "spanx": [0]},
    ]


def parameter_chart(key: str, searched: dict[str, list[Any]], trials: list[Trial], best: dict[str, Any]) -> Chart:
    ((kind, values),) = searched.items()
    listed = kind in ("choice", "grid")
    scored = [
        trial for trial in trials[::-1] if trial.status in ("failed", "diverged") or _value(trial, best) is not None
    ]
    places = [values.index(trial.params[key]) if listed else trial.params[key] for trial in scored]
    series = [
        _drawn(trial, best, "dots", {"x": [x], "y": [trial.value]}) for trial, x in zip(scored, places, strict=True)
    ]
    labels = [number(each) if isinstance(each, float) else shown(each) for each in values]
    axis = (
        {"labels": labels, "spanx": [-0.4, len(values) - 0.6]} if listed else {"spanx": values, "logx": "log" in kind}
    )
    return {"title": key, "x": key, "note": kind, "mode": best["mode"], "series": series, **axis}
