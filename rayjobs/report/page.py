"""The page: text and tables as HTML, and the charts as data that its one script draws."""

import base64
import hashlib
import json
import posixpath
import shlex
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from rayjobs import runs, storage
from rayjobs.display import number
from rayjobs.errors import UserError
from rayjobs.report import charts
from rayjobs.report.metrics import Columns, curve, read_columns, score_of, weights_of
from rayjobs.settings import is_uri
from rayjobs.status import describe, facts, read_each, read_folder
from rayjobs.tuning.trials import Trial

SWEEP_POINTS, MAX_ERRORS, ERROR_CHARACTERS = 60_000, 20, 6000


class Markup(str):
    """HTML. All other text is escaped on its way into a tag."""


def _tag(name: str, *children: str, **attributes: Any) -> Markup:
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(each))}"' for key, each in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else escape(child) for child in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def _section(title: str, *children: str) -> str:
    return _tag("section", _tag("h2", title), *children) if any(children) else ""


def _figures(drawn: Iterable[charts.Chart], size: str = "small") -> str:
    figures = [
        _tag("figure", Markup(f"<script type=application/json>{data}</script>"))
        for chart in drawn
        if any(series["x"] for series in chart["series"])
        for data in [json.dumps(chart, separators=(",", ":")).replace("<", "\\u003c")]
    ]
    return _tag("div", *figures, class_=f"charts {size}") if figures else ""


def _cell(value: Any) -> Markup:
    if isinstance(value, Markup):
        return _tag("td", value)
    if type(value) in (int, float):
        return _tag("td", f"{value:,}" if isinstance(value, int) else number(value), data_number=value)
    return _tag("td", "" if value is None else charts.shown(value))


def _table(name: str, head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    header = _tag("thead", _tag("tr", *(_tag("th", _tag("button", each)) for each in head)))
    body = _tag("tbody", *(_tag("tr", *map(_cell, row)) for row in rows))
    return _tag("div", _tag("table", header, body, id=name), class_="card scroll") if rows else ""


def _badge(status: str) -> Markup:
    return _tag("span", status, class_=f"badge {status}")


def _tile(label: str, text: str) -> Markup:
    main, _, aside = text.rpartition(" (") if text.endswith(")") else (text, "", "")
    return _tag("div", _tag("dt", label), _tag("dd", _tag("b", main), _tag("small", aside[:-1])), class_="card")


def _repeat(folder: str, name: str, what: str, params: dict[str, Any]) -> str:
    config = name if is_uri(folder) else f"{folder}/{name}"
    values = (_tag("span", f"{key} ", _tag("b", charts.shown(value))) for key, value in params.items())
    return _tag(
        "div",
        _tag("p", f"To repeat {what}" + (f", download {folder}/{name} and run" if is_uri(folder) else ""), *values),
        _tag("pre", shlex.join(["rayjobs", "train", config, "--out", f"{folder}-again"]), id="command"),
        class_="card repeat",
    )


def _errors(errors: list[tuple[str, str]]) -> list[Markup]:
    """Each message once, with all who met it."""
    sufferers: dict[str, list[str]] = {}
    for name, error in errors:
        sufferers.setdefault(error, []).append(name)
    blocks = []
    for error, who in list(sufferers.items())[:MAX_ERRORS]:
        names = ", ".join(who[:10]) + (f" and {len(who) - 10:,} more" if who[10:] else "")
        text = "…" * (len(error) > ERROR_CHARACTERS) + error[-ERROR_CHARACTERS:]
        blocks.append(_tag("div", _tag("p", names), _tag("pre", text), class_="card error"))
    more = len(sufferers) - MAX_ERRORS
    return blocks + [_tag("p", f"{more:,} more are in {runs.SUMMARY}.")] * (more > 0)


class _Page:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.summary, self.trials = read_folder(folder)
        self.status = describe(folder, self.summary, self.trials)
        self.best = self.status["best"]
        self.errors = [(f"the {self.status['kind']}", self.summary["error"])] if self.summary.get("error") else []
        self.errors += sorted((f"trial {trial.id}", trial.error) for trial in self.trials if trial.error)

    def columns(self, run: str, names: list[str] | None = None) -> Columns:
        try:
            return read_columns(run, names)
        except UserError as error:
            self.errors.append(("this report", str(error)))
            return {}

    def curve_of(self, trial: Trial) -> dict[str, Any]:
        metric, points = self.best["metric"], min(max(SWEEP_POINTS // len(self.trials), 8), 400)
        columns = self.columns(trial.folder(self.folder), list(weights_of(metric)))
        return curve(columns["step"], score_of(columns, metric), points) if columns else {"x": [], "y": []}

    def score(self, trial: Trial) -> float | str | None:
        if trial.best and trial.value is not None and trial.best["metric"] != self.best["metric"]:
            return f"{trial.best['metric']} {number(trial.value)}"  # it ended in an earlier phase
        return trial.value

    def one_run(self, run: str, whose: str) -> list[str]:
        columns = self.columns(run)
        head = ("records", "skipped", "cut", "batches", "passes")
        sources = [(name, *map(each.get, head)) for name, each in runs.read_summary(run).get("sources", {}).items()]
        learning = charts.run_charts(columns, None if whose else self.best) if columns else []
        schedules = charts.schedule_charts(columns) if columns else []
        others = charts.other_charts(columns, self.best["metric"] if self.best else "")
        return [
            "" if whose else _section("Learning", _figures(learning, "large")),
            _section(f"Mix, curriculum and schedule{whose}, as they ran", _figures(schedules)),
            _section(f"Training data{whose}", _table("sources", ("source", *head), sources)),
            _section(f"Other metrics{whose}", _figures(learning + others if whose else others)),
        ]

    def sweep(self) -> list[str]:
        best, trials, sections = self.best, self.trials, []
        keys = list(trials[0].params) if trials else []
        if best:
            curves = read_each(self.folder, self.curve_of, trials)
            settings = (runs.read_experiment(self.folder) or {})["settings"]
            scatters = [charts.parameter_chart(key, settings[f"search.space.{key}"], trials, best) for key in keys]
            sections += [
                _section(
                    "Learning", _figures(charts.sweep_charts(trials, curves, best, self.summary["rungs"]), "large")
                ),
                _section(f"Best {best['metric']} of each trial, against each parameter", _figures(scatters)),
            ]
        rows = [(t.id, _badge(t.status), self.score(t), t.step, *map(t.params.get, keys)) for t in trials]
        table = _table("trials", ("trial", "status", best["metric"] if best else "score", "step", *keys), rows)
        sections.append(_section(f"Trials, ranked by {self.summary['ranking']}", table))
        return sections + (self.one_run(trials[0].folder(self.folder), f" of trial {trials[0].id}") if trials else [])

    def body(self) -> Markup:
        status, folder, winner = self.status, self.folder, self.summary.get("best")
        if status["kind"] == "sweep":
            sections = self.sweep()
            repeat = _repeat(folder, "best.yaml", f"trial {winner['id']}", winner["params"]) if winner else ""
        else:
            sections, repeat = self.one_run(folder, ""), _repeat(folder, runs.CONFIG, "this run", {})
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(status["updated"]))
        title = _tag("h1", posixpath.basename(folder), _badge(status["status"]))
        return _tag(
            "body",
            _tag("header", title, _tag("p", f"rayjobs {status['kind']} · {folder} · as of {when}")),
            _tag("dl", *(_tile(label, text) for label, text in facts(status).items())),
            repeat,
            _tag("noscript", "The charts need JavaScript."),
            _section("Errors", *_errors(self.errors)),
            *sections,
        )


def write_report(folder: str, to: str | None = None) -> str:
    """Write the page for a run or a sweep, finished or not, and return its path."""
    folder = storage.absolute(folder)
    to = storage.absolute(to or f"{folder}/report.html")
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    hashes = [base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script)]
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'"
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy.format(*hashes)}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', posixpath.basename(folder), ' · rayjobs')}<style>{style}</style>"
        f'<script type="module">{script}</script>{_Page(folder).body()}</html>\n'
    )
    try:
        storage.write(to, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"cannot write {to}: {error.strerror or error}. Name another file for the report.") from None
    return to
