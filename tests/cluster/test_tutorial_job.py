import subprocess
import sys

import pytest

from rayjobs import runs
from tests.pages import commands, write_files

pytestmark = pytest.mark.ray


def test_the_tutorials_job(rehearsal, tmp_path):
    write_files("tutorial.md", tmp_path)
    subprocess.run([sys.executable, "make_data.py"], cwd=tmp_path, check=True)
    (job,) = [arguments for program, *arguments in commands("tutorial.md") if program == "ray"]
    log = rehearsal.ray(*job, cwd=tmp_path)
    summary = runs.read_summary(str(rehearsal.storage / "runs/job"))
    assert (summary["status"], len(summary["trials"])) == ("finished", 8), log
    assert summary["best"]["value"] > 0.8
    assert f"{rehearsal.storage}/runs/job" in log
