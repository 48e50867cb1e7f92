"""A sweep's own files: what it was started as, and its summary."""

import json
import time
from typing import Any

from rayjobs import runs, storage
from rayjobs.config.schema import Config
from rayjobs.config.search import Search
from rayjobs.errors import UserError
from rayjobs.tuning.trials import Trial

SUMMARY_SECONDS = 2
SUMMARY_TRIALS = 100
"""A summary lists every trial, so a sweep with more than this many writes it less often."""
RULE = "the best evaluation of each trial that ran to its end"


class Ledger:
    def __init__(self, out: str, config: Config, search: Search, data: dict[str, str]) -> None:
        """Claim a new folder, or check that the sweep in it is this one."""
        self.out = out
        free = {"concurrency", "target", "time", "space"} | (set() if search.scheduler == "pbt" else {"trials"})
        settings = runs.settings_of(config)
        settings |= {f"search.{key}": value for key, value in search.model_dump(mode="json", exclude=free).items()}
        settings |= {f"search.space.{key}": each.model_dump() for key, each in search.space.items()}
        now = json.loads(json.dumps({"settings": settings | {"train.steps": config.train.steps}, "data": data}))
        before = runs.read_experiment(out)
        if before and "state" in before:
            raise UserError(f"{out} holds a run. Resume it with `rayjobs train`, or choose another --out.")
        if before and storage.exists(f"{out}/trials"):
            whole = config.model_copy(update={"search": search})
            runs.refuse_changes(out, before["settings"] | before["data"], now["settings"] | now["data"], config=whole)
        runs.write_experiment(out, now)
        storage.keep_out_of_git(out)
        self._began = time.monotonic() - runs.read_summary(out).get("seconds", 0)
        self._written = -float("inf")

    @property
    def seconds(self) -> float:
        """How long the sweep has run, over all its commands."""
        return round(time.monotonic() - self._began, 3)

    def is_stale(self, trials: int) -> bool:
        return time.monotonic() - self._written >= SUMMARY_SECONDS * max(trials / SUMMARY_TRIALS, 1)

    def summarise(self, facts: dict[str, Any], trials: list[Trial], winner: Trial | None) -> dict[str, Any]:
        self._written, best = time.monotonic(), None
        if winner and winner.best:
            best = {"id": winner.id, "params": winner.params, "parent": winner.parent, **winner.best}
            best["checkpoint"] = f"trials/{winner.id}/{winner.best['checkpoint']}"
        rows = [
            {key: getattr(each, key) for key in ("id", "params", "status", "step", "value", "ended", "parent", "error")}
            | {"metrics": each.best and each.best["metrics"]}
            for each in trials
        ]
        own = {"error": None, "seconds": self.seconds, "ranking": RULE, "best": best, "trials": rows}
        return runs.update_summary(self.out, facts | own)
