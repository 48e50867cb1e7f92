"""Generated problems from four families."""

import json
from pathlib import Path

from rayjobs.models.chaincoder.generate import problems, write_problems

FAMILIES = ("sum", "filter", "any", "range")


def write_data(folder: Path) -> None:
    write_problems(folder / "data", {"train": 400, "valid": 12, "test": 12}, FAMILIES)
    rows = [{key: row[key] for key in ("question", "input_output")} for row in problems("test", 3, FAMILIES)]
    (folder / "predict.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
