"""`status`: where a run or a sweep stands, from its folder alone."""

import fcntl
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rayjobs import locating, runs, storage
from rayjobs.display import duration, number, table
from rayjobs.errors import UserError
from rayjobs.redaction import printable
from rayjobs.settings import is_uri
from rayjobs.tuning.trials import Trial, ranked

BUCKET_READS = 16
_Item = TypeVar("_Item")
_Found = TypeVar("_Found")


def read_each(folder: str, read: Callable[[_Item], _Found], items: Iterable[_Item]) -> list[_Found]:
    """A bucket's reads mostly wait, so they overlap."""
    if not is_uri(folder):
        return list(map(read, items))
    with ThreadPoolExecutor(BUCKET_READS) as threads:
        return list(threads.map(read, items))


def _abandoned(folder: str) -> bool:
    """Whether it is certain that nobody holds the folder. A bucket's lease would take seconds of watching to tell."""
    if is_uri(folder):
        return False
    if os.path.exists(f"{folder}/{runs.TRIAL}"):  # a trial is held by its sweep
        folder = os.path.dirname(os.path.dirname(os.path.realpath(folder)))
    try:
        with open(f"{folder}/.lock", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that two readers do not see each other
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def read_folder(folder: str) -> tuple[dict[str, Any], list[Trial]]:
    """The summary as it is true now, and a sweep's trials, best first."""
    summary = runs.read_summary(folder)
    if summary.get("status") == "running" and _abandoned(folder) and runs.read_summary(folder) == summary:
        summary |= {"status": "stopped", "killed": True}  # read twice: a writer may have ended between the two looks
    if not summary and storage.exists(f"{folder}/{runs.SUMMARY}"):
        raise UserError(f"{folder}/{runs.SUMMARY} is damaged. Repeat the command that made it, which writes a new one.")
    if not summary and not storage.exists(f"{folder}/.lock"):
        raise UserError(f"{folder} is not a run or a sweep: it has no {runs.SUMMARY}. Name the folder given as --out.")
    summary = summary or {"status": "stopped" if _abandoned(folder) else "running"}  # still preparing its data

    def read_trial(row: dict[str, Any]) -> tuple[Trial, int]:
        name = locating.checked_id(folder, row["id"])
        trial = Trial(name, row["params"], row["status"], row["step"], error=row["error"], ended=row["ended"])
        own = runs.read_summary(trial.folder(folder))
        trial.step, trial.best = max(trial.step, own.get("step", 0)), own.get("best")
        if trial.status == "running" and summary["status"] != "running":
            trial.status = "stopped"
        try:
            trial.losses = storage.read_json(f"{trial.folder(folder)}/{runs.TRIAL}")["losses"]
        except (FileNotFoundError, ValueError):  # users delete trials to make room
            score = summary["best"] or {"metric": "score", "mode": "min", "step": trial.step}
            trial.best = score | {"value": row["value"]}
        return trial, trial.losses + own.get("restarts", 0)

    found = read_each(folder, read_trial, summary.get("trials", []))
    summary["restarts"] = summary.get("restarts", 0) + sum(restarts for _, restarts in found)
    return summary, ranked([trial for trial, _ in found])


def describe(folder: str, summary: dict[str, Any], trials: list[Trial]) -> dict[str, Any]:
    seconds, error = summary.get("seconds", 0), summary.get("error")
    if "trials" in summary:
        ended = sorted((trial for trial in trials if trial.ended is not None), key=lambda trial: trial.ended or 0)
        done, total = len(ended), summary["planned"]
        best = next((t.best | {"id": t.id, "params": t.params} for t in trials if t.best and t.value is not None), None)
        error = error or next((f"trial {trial.id}: {trial.error}" for trial in reversed(ended) if trial.error), None)
        running = {trial.id: trial.step for trial in trials if trial.status == "running"}
        own = {"kind": "sweep", "planned": total, "trials": dict(Counter(trial.status for trial in trials))}
        own |= {"running": dict(sorted(running.items())), "step": trials[0].step if trials else 0}
    else:
        done, total = summary.get("step", 0), summary.get("steps", 0)
        # A phase has no best of its own until its first evaluation.
        best = summary.get("best") or next(reversed(summary.get("phases", {}).values()), None)
        own = {"kind": "run", "step": done}
    estimable = summary["status"] in ("running", "stopped") and done
    return {"folder": folder, "status": summary["status"], "killed": summary.get("killed", False), **own} | {
        "steps": summary.get("steps"),
        "seconds": seconds,
        "seconds_left": round(seconds * max(total - done, 0) / done, 1) if estimable else None,
        "best": best and {key: best[key] for key in ("metric", "mode", "value", "step", "id", "params") if key in best},
        "restarts": summary["restarts"],
        "error": error,
        "updated": summary.get("updated"),
    }


def status_of(folder: str) -> dict[str, Any]:
    """Step, time left at the pace so far, best score, restarts and last error. A sweep's step is its best trial's."""
    folder = storage.absolute(folder)
    return describe(folder, *read_folder(folder))


def facts(status: dict[str, Any]) -> dict[str, str]:
    """A status in words, by label."""
    best, left, found = status["best"], status["seconds_left"], {}
    if best and best["value"] is not None:
        where = f"trial {best['id']}, " if "id" in best else ""
        found["best"] = f"{best['metric']} {number(best['value'])} ({where}step {best['step']:,})"
    if status["kind"] == "sweep":
        counts = ", ".join(f"{count:,} {name}" for name, count in status["trials"].items())
        found["trials"] = f"{sum(status['trials'].values()):,} of {status['planned']:,}" + (counts and f" ({counts})")
        steps = ", ".join(f"trial {name} at {step:,}" for name, step in list(status["running"].items())[:8])
        found["steps"] = f"{status['steps']:,}" + (steps and f" ({steps}{', ...' * (len(status['running']) > 8)})")
    else:
        found["step"] = "not started" if status["steps"] is None else f"{status['step']:,} of {status['steps']:,}"
    found["time"] = duration(status["seconds"]) + ("" if left is None else f" (about {duration(left)} left)")
    return found | {"restarts": str(status["restarts"])}


def as_text(status: dict[str, Any]) -> str:
    state = status["status"]
    if status["killed"]:
        state += " (its process is gone; the same command resumes it)"
    elif state == "running" and status["updated"]:
        state += f" (updated {duration(max(time.time() - status['updated'], 0))} ago)"
    rows = {status["kind"]: status["folder"], "status": state} | facts(status)
    if params := (status["best"] or {}).get("params"):
        rows["values"] = " ".join(f"{key}={number(value)}" for key, value in params.items())
    return printable(table(rows.items()) + (f"\nlast error: {status['error']}" if status["error"] else ""))
