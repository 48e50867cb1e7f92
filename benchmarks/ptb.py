"""Penn Treebank to a validation perplexity of 121.4, as whole processes. It takes about five minutes."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.processes import penn_treebank, run
from rayjobs import workloads

TARGET = 121.4
PATIENCE = 3
"""The plain loop starts no epoch after this many times our seconds, so its figure may be too kind."""


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"sources.ptb.{split}={penn_treebank()}/ptb.{split}.txt" for split in ("train", "valid", "test")]
        recipe = workloads.PACKAGE / "models/lm/ptb.yaml"
        ours, _ = run("rayjobs", "train", recipe, *files, f"cache={folder}/cache", "--out", f"{folder}/run")
        reached = json.loads(Path(folder, "run/summary.json").read_text())["best"]["value"]
    assert reached <= TARGET, reached
    theirs, scores = run("benchmarks.plain_ptb", penn_treebank(), TARGET, PATIENCE * ours)
    print(f"rayjobs reached {reached:.1f}; the plain loop {' '.join(scores.split())}", file=sys.stderr)
    return [Row(f"time to perplexity {TARGET}", "s", ours, theirs, "a plain tied 2x200 LSTM loop")]
