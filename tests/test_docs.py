import json
import re
import subprocess
import sys

import numpy as np
import pytest

from docs import write_config_page
from rayjobs import runs
from rayjobs.cli import app
from rayjobs.config.loading import load_config
from rayjobs.errors import UserError
from tests.pages import ROOT, blocks, commands, write_files
from tests.support import toy_config, train, write_config


def test_the_config_reference_is_current():
    assert write_config_page.PAGE.read_text() == write_config_page.page(), "run python docs/write_config_page.py"


def test_the_example_configs_are_valid(tmp_path):
    (tmp_path / "train.yaml").write_text(blocks("config.md", "yaml")[0])
    (tmp_path / "sweep.yaml").write_text(blocks("sweeps.md", "yaml")[0])
    assert load_config(tmp_path / "sweep.yaml").search.trials == 32


def test_the_tutorial_on_one_machine(ray_cluster, tmp_path, monkeypatch, capsys):
    """Its job is in tests/cluster."""
    write_files("tutorial.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    printed = {}
    for program, *arguments in commands("tutorial.md"):
        if program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        elif program != "ray":
            assert not {"rayjobs": app}[program](arguments, standalone_mode=False)
            printed[arguments[0]] = capsys.readouterr()
    assert "knob grain" in printed["check"].out
    assert "resuming in runs/train: 300 steps" in printed["train"].err
    summary = runs.read_summary("runs/train")
    assert (summary["workers"], summary["sources"]["drawings"]["batches"]) == (2, 450)
    assert summary["best"]["value"] > 0.8
    accuracy = json.loads(printed["eval"].out)["accuracy"]
    assert accuracy > 0.8
    assert np.mean(np.loadtxt(printed["predict"].out.splitlines()) == np.load("test-y.npy")) == accuracy


def test_the_tutorials_notebook(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cell, kernel = blocks("tutorial.md", "python")[-1], {"__name__": "__main__"}
    exec(cell, kernel)
    first = dict(kernel)
    assert kernel["summary"]["best"]["value"] > 0.9
    assert np.mean(kernel["labels"] == (kernel["points"].sum(1) > 0).numpy()) > 0.9
    assert kernel["best"]["params"] == {"optimizer.lr": 0.03}
    exec(cell, kernel)
    assert (kernel["summary"]["best"], kernel["best"]) == (first["summary"]["best"], first["best"])
    with pytest.raises(UserError, match=r"optimizer\.lr: 0\.01 -> 0\.02"):
        exec(cell.replace('"lr": 0.01', '"lr": 0.02'), kernel)


def test_the_example_callback_is_heard(tmp_path, capsys):
    write_files("tracking.md", tmp_path)
    config = toy_config(tmp_path, tracking={"callbacks": ["hooks.py:Alert"]})
    train(write_config(tmp_path / "train.yaml", config), tmp_path / "run")
    assert capsys.readouterr().out == "run: finished\n"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
