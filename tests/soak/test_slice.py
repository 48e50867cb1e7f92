import subprocess
import sys

import pytest

from tests.soak.processes import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
def test_a_slice_of_the_soak_without_ray():
    line = [sys.executable, "-m", "tests.soak", "--only", "in process", "--kills", "8"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "8 of 8 kills survived" in done.stdout) == (0, True), done.stdout + done.stderr
