"""Writes the stored run, sweep and export: `python -m tests.stored.write`.

Every later version must open them as they are. So after a release, add new ones beside them, and do not run this.
"""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import rayjobs
from rayjobs.errors import Stopped
from rayjobs.models.lm.task import TASK
from tests.support import history, trace, train

STORED = Path(__file__).parent
STOP_AT = 4
LINE = "the keeper opens the gate"


def main():
    for name in ("run", "sweep", "export", "whole"):
        shutil.rmtree(STORED / name, ignore_errors=True)
    train(STORED / "train.yaml", whole := STORED / "whole")
    model = rayjobs.load(whole)
    model.export(STORED / "export")
    expected = {"history": history(whole), "trace": trace(whole), "valid": model.evaluate()}
    (STORED / "expected.json").write_text(json.dumps(expected | {"predicted": model.predict([LINE])[0]}) + "\n")

    def stopping(self, model, batch, lane, loss=TASK.loss):
        if lane.step == STOP_AT:
            signal.raise_signal(signal.SIGTERM)
        return loss(self, model, batch, lane)

    with patch.object(TASK, "loss", stopping), suppress(Stopped):
        train(STORED / "train.yaml", STORED / "run")
    rayjobs.tune(STORED / "sweep.yaml", out=STORED / "sweep")

    # What belongs to this machine goes, and so does the `.gitignore` that would hide the rest.
    for pattern in ("whole", ".*", "logs", "report.html"):
        for each in list(STORED.rglob(pattern)):
            shutil.rmtree(each) if each.is_dir() else each.unlink(missing_ok=True)
    for file in STORED.rglob("summary.json"):
        summary = json.loads(file.read_text())
        summary.pop("nodes", None)
        file.write_text(json.dumps(summary, indent=1) + "\n")


if __name__ == "__main__":
    main()
