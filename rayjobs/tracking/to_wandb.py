"""Weights & Biases."""

import os
import sys
from pathlib import Path
from typing import Any

from rayjobs import storage
from rayjobs.callbacks import Callback, Run
from rayjobs.errors import UserError
from rayjobs.tracking import lasting_path, numbers_of, outcome_of, set_defaults

EXIT_CODES = {"finished": 0, "pruned": 0, "stopped": 255, "diverged": 1, "failed": 1}
"""255 is what W&B itself gives an interrupted run."""
_open: dict[str, Any] = {}
"""W&B's runs by id. One that failed stays open in this process, and cannot start again until it is finished."""


class WandB(Callback):
    background = True

    def __init__(self, project: str) -> None:
        set_defaults(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        if "wandb" not in sys.modules:  # a parent process's service would hold a killed run open, and refuse its id
            os.environ.pop("WANDB_SERVICE", None)
        import wandb

        self.wandb = wandb
        self.project = project
        self.offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
        if not self.offline and not any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))):
            raise UserError("tracking.wandb needs WANDB_API_KEY in the environment, or WANDB_MODE=offline.")
        self.folder = Path(lasting_path(os.path.join(os.environ.get("WANDB_DIR", ""), "wandb")))

    def start(self, run: Run) -> int:
        if run.id in _open:
            _open.pop(run.id).finish(EXIT_CODES["stopped"])
        storage.keep_out_of_git(str(self.folder))
        if self.offline:  # an offline run cannot be resumed, so it is written again from its first step
            for earlier in self.folder.glob(f"offline-run-*-{run.id}"):
                storage.remove(str(earlier))
        # This process is not the one that trains, and its command line and output may hold secrets.
        settings = self.wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        opened = _open[run.id] = self.wandb.init(
            project=self.project,
            dir=self.folder.parent,
            id=run.id,
            name=run.name,
            group=f"{run.sweep.name}-{run.sweep.id[:8]}" if run.sweep else None,
            config=run.settings,
            resume=None if self.offline else "allow",
            reinit="create_new",
            settings=settings,
        )
        opened.summary["status"] = "running"
        return opened.step - 1

    def log(self, run: Run, line: dict[str, Any]) -> None:
        _open[run.id].log(numbers_of(line), step=line["step"], commit=True)

    def end(self, run: Run, summary: dict[str, Any]) -> None:
        opened = _open.pop(run.id)
        opened.summary.update(outcome_of(summary))
        opened.finish(EXIT_CODES[summary["status"]])
