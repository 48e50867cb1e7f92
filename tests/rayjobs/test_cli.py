"""The commands, as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rayjobs import cli, runs
from tests import private
from tests.support import (
    TOY,
    assert_same_weights,
    command,
    environment,
    history,
    numbered,
    toy_config,
    trace,
    train,
    write_config,
    write_lines,
)


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command in this process. Returns its exit code, output and errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["rayjobs", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call


def processes_with(marker):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process.name] * (marker.encode() in (process / "environ").read_bytes())
        except OSError:
            continue
    return found


def test_from_init_to_export(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("init", "lm", "project")[0] == 0
    assert run("init", "lm", "project")[0] == 2
    checked = json.loads(run("check", "project/train.yaml", "train.steps=6", "--json")[1])
    assert checked["curriculum"]["length"] == [32, 31, 29, 28, 27, 26]
    assert checked["mix"]["batches"] == {"reference": 4, "docstrings": 2}
    assert run("prepare", "project/train.yaml")[:2] == (0, "")
    assert run("train", "project/train.yaml", "train.steps=6", "--in-process")[:2] == (0, "")
    summary = runs.read_summary("runs/train")
    assert summary["sources"]["reference"]["records"] == checked["sources"]["reference"]["records"]
    assert json.loads(run("eval", "runs/train")[1])["perplexity"] == summary["best"]["value"]
    assert json.loads(run("eval", "runs/train", "--split", "test", "--checkpoint", "last")[1])["tokens"] > 1000

    write_lines(tmp_path / "new.txt", ["the object", "", "a\u2028b"])
    assert run("export", "runs/train", "model")[0] == 0
    shutil.rmtree("project")
    results = [json.loads(line) for line in run("predict", "model", "new.txt")[1].splitlines()]
    assert [each.get("text") for each in results] == ["the object", None, "a\u2028b"]


def test_control_codes_in_data_reach_no_terminal(run, tmp_path):
    text = "a\x1b[2J b\x9b2J"
    lines = write_lines(tmp_path / "a.txt", [text])
    config = {"task": {"type": "lm", "width": 4}, "sources": {"a\x1b[2J": {"train": lines}}, "train": {"steps": 1}}
    train(file := write_config(tmp_path / "c.yaml", config), tmp_path / "run")
    shown = run("check", file)[1] + (predicted := run("predict", tmp_path / "run", lines)[1])
    assert (json.loads(predicted)["text"], "\x1b" in shown, "\x9b" in shown) == (text, False, False)


def test_exit_codes_and_messages(run, tmp_path):
    file = write_config(tmp_path / "c.yaml", toy_config(tmp_path))
    code, _, said = run("train", file, f"sources.a.train={tmp_path}/none/*.txt", "--out", tmp_path / "run")
    assert (code, said.count("\n"), f"no file at {tmp_path}/none/*.txt" in said) == (2, 1, True)
    assert run("train", file, "optimizer.lr=1e38", "--in-process", "--out", tmp_path / "run")[0] == 1
    assert run("eval", tmp_path / "nothing")[0] == 2
    assert run("tune", file)[0] == 2


@pytest.mark.ray
@pytest.mark.skipif(not private.available(), reason="needs network namespaces, unshare and ip")
def test_a_default_run_is_private_quiet_and_leaves_nothing(starter, tmp_path):
    (tmp_path / "home").mkdir()
    settings = [
        "train.epochs=20",
        "train.eval_every=2",
        "sources.reference.limit=40",
        "batch.lanes=2",
        "resources.workers=2",
    ]
    env = {"HOME": str(tmp_path / "home"), "MARK": str(tmp_path)}
    done = command(
        "train",
        starter("lm") / "train.yaml",
        *settings,
        cwd=tmp_path,
        env=env,
        prefix=[sys.executable, private.__file__],
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout, "\x1b" in done.stderr, "\r" in done.stderr) == ("", False, False)
    assert len(done.stderr.splitlines()) <= 60
    assert (tmp_path / "runs/train/logs/rayjobs.log").read_text().count("valid/perplexity") > len(
        done.stderr.splitlines()
    )
    assert not list((tmp_path / "home").iterdir())
    time.sleep(2)
    assert not processes_with(f"MARK={tmp_path}")


@pytest.mark.skipif(not private.available(), reason="needs network namespaces, unshare and ip")
def test_the_privacy_check_notices_an_open_listener_and_a_request():
    code = "import os, socket, time; s = socket.create_server(('', 0)); time.sleep(1)\n"
    code += "port = os.environ['http_proxy'].split(':')[2]\n"
    code += "socket.create_connection(('127.0.0.1', port)).sendall(b'GET x\\n'); time.sleep(0.3)"
    done = subprocess.run(
        [sys.executable, private.__file__, sys.executable, "-c", code], capture_output=True, text=True
    )
    assert (done.returncode, "listened on 0.0.0.0" in done.stderr, "asked the proxy: GET x" in done.stderr) == (
        1,
        True,
        True,
    )


@pytest.mark.ray
def test_a_signal_saves_and_relative_paths_work_from_any_folder(ray_cluster, tmp_path):
    project = tmp_path / "project"
    write_lines(project / "data/a.txt", numbered(50))
    (project / "models.py").write_text(TOY.read_text())
    (project / "mine.py").write_text("from models import Toy\n")
    config = toy_config(
        tmp_path, batch={"lanes": 2}, train={"steps": 150, "save_every": 1000}, resources={"workers": 2}
    )
    del config["cache"]
    write_config(
        project / "c.yaml",
        config | {"task": {"type": "mine.py:Toy", "sleep": 0.01}, "sources": {"a": {"train": "data/a.txt"}}},
    )
    log = project / "out/metrics.jsonl"

    line = [sys.executable, "-m", "rayjobs", "train", "c.yaml", "--out", "out"]
    with subprocess.Popen(
        line, cwd=project, env=environment(), stderr=subprocess.PIPE, text=True, process_group=0
    ) as driver:
        while driver.poll() is None and not (log.exists() and log.read_text().count("\n") >= 20):
            time.sleep(0.02)
        os.killpg(driver.pid, signal.SIGTERM)  # to the whole group, as `timeout` does
        said = driver.communicate()[1]
    summary = runs.read_summary(str(project / "out"))
    assert (driver.returncode, summary["status"]) == (143, "stopped"), said
    assert said.endswith("and saved. To resume: rayjobs train c.yaml --out out\n")
    assert 20 <= summary["step"] == history(project / "out")[-1]["step"] < 150

    done = command("train", "project/c.yaml", "--out", "project/out", cwd=tmp_path, env=ray_cluster)
    assert done.returncode == 0, done.stderr
    train(config, tmp_path / "reference")
    assert trace(project / "out") == trace(tmp_path / "reference")
    assert_same_weights(project / "out", tmp_path / "reference", tolerance=1e-5)
