"""A real MLflow store in a SQLite file, and W&B's offline mode."""

import json
import os
import random
import shutil
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import pytest

import rayjobs
from rayjobs import runs
from rayjobs.config.tracking import Tracking
from rayjobs.errors import RunFailed, Stopped, UserError
from rayjobs.tracking import trackers
from tests.following import followed_sweep
from tests.support import command, population_sweep, read_lines, toy_config, train, write_config

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
KEY = "0123456789" * 4


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    places = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    own |= QUIET | places | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "WANDB_API_KEY": KEY}
    with patch.dict(os.environ, own, clear=True):
        pytest.importorskip("mlflow")
        wandb = pytest.importorskip("wandb")
        yield folder
        wandb.teardown()


@pytest.fixture
def tracking(tmp_path):
    return {"mlflow": tmp_path.name, "wandb": tmp_path.name}


def in_mlflow(experiment):
    """By name: each run, and its losses by step."""
    import mlflow

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    assert len({run.info.run_name for run in found}) == len(found)
    return {
        run.info.run_name: (run, sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")))
        for run in found
    }


def wandb_records(file):
    """A LevelDB log: blocks of 32 KiB, in which a record may come in several parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def in_wandb(home, project):
    """By name: each run, its losses by step, its status and its exit code."""

    def values(items):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = {}
    for file in home.glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        run = next(each.run for each in records if each.HasField("run"))
        if run.project == project:
            assert run.display_name not in found
            lines = [(each.history.step.num, values(each.history.item)) for each in records if each.HasField("history")]
            summary = values(item for each in records for item in each.summary.update)
            (code,) = [each.exit.exit_code for each in records if each.HasField("exit")]
            losses = [(step, line.get("loss")) for step, line in lines]
            found[run.display_name] = run, values(run.config.update), losses, (summary["status"], code)
    return found


def losses(folder):
    return [(line["step"], line["loss"]) for line in read_lines(folder / "metrics.jsonl")]


def test_one_tracker_run_across_a_stop_a_lost_checkpoint_and_a_kill(tmp_path, home, tracking):
    config, out = toy_config(tmp_path, train={"save_every": 2, "keep": 3}, tracking=tracking), tmp_path / "run"
    config["task"] |= {"signal_at": {"5": "SIGTERM", "8": "SIGKILL"}, "markers": str(tmp_path)}
    file = write_config(tmp_path / "train.yaml", config)
    with pytest.raises(Stopped):
        train(file, out)
    assert in_mlflow(tmp_path.name)["run"][0].info.status == "KILLED"
    assert in_wandb(home, tmp_path.name)["run"][3] == ("stopped", 255)
    shutil.rmtree(out / "checkpoints/step-00000005")  # so the trackers are ahead of the run
    assert command("train", file, "--in-process", "--out", out).returncode == -9
    best = train(file, out)["best"]
    rayjobs.train(file, ["optimizer.lr=0.1", "train.steps=12"], out=tmp_path / "fork", fork=out, in_process=True)

    mlflow, wandb = in_mlflow(tmp_path.name), in_wandb(home, tmp_path.name)
    assert mlflow.keys() == wandb.keys() == {"run", "fork"}
    for name, steps in (("run", 10), ("fork", 12)):
        assert mlflow[name][1] == wandb[name][2] == losses(tmp_path / name)
        assert len(mlflow[name][1]) == steps
        assert (mlflow[name][0].info.status, wandb[name][3]) == ("FINISHED", ("finished", 0))
    data = mlflow["run"][0].data
    assert (data.params["optimizer.lr"], wandb["run"][1]["optimizer.lr"]) == ("0.5", 0.5)
    assert float(data.tags["rayjobs.best_value"]) == data.metrics["valid/loss"] == best["value"]
    assert [each for each in tmp_path.rglob("*") if each.is_file() and KEY.encode() in each.read_bytes()] == []


@pytest.mark.parametrize("scheduler", ["pbt", "asha"])
def test_a_sweeps_trials_are_grouped(tmp_path, home, tracking, scheduler):
    config = population_sweep(tmp_path)
    config["search"]["scheduler"] = scheduler
    followed_sweep(config, tmp_path / "sweep", trackers(Tracking(**tracking)))
    trials = runs.read_summary(str(tmp_path / "sweep"))["trials"]
    mlflow, wandb = in_mlflow(tmp_path.name), in_wandb(home, tmp_path.name)
    parent, _ = mlflow.pop("sweep")
    assert (parent.info.status, len(mlflow), len(wandb)) == ("FINISHED", len(trials), len(trials))
    assert {trial["status"] for trial in trials} == {"finished", "pruned"}
    for trial in trials:
        (run, logged), (theirs, _, sent, ending) = (each[f"sweep/{trial['id']}"] for each in (mlflow, wandb))
        assert logged == sent == losses(tmp_path / "sweep/trials" / trial["id"])
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert theirs.run_group == f"sweep-{parent.data.tags['rayjobs.id'][:8]}"
        assert run.data.tags["rayjobs.status"] == ending[0] == trial["status"]


def test_a_diverged_run_has_failed(tmp_path, home, tracking):
    with pytest.raises(RunFailed):
        train(toy_config(tmp_path, optimizer={"lr": 1e38}, tracking=tracking), tmp_path / "run")
    assert in_mlflow(tmp_path.name)["run"][0].info.status == "FAILED"
    assert in_wandb(home, tmp_path.name)["run"][3] == ("diverged", 1)


def test_trackers_leave_the_global_generator_alone(tmp_path, tracking):
    train(toy_config(tmp_path), tmp_path / "run")
    following = rayjobs.callbacks.Callbacks(trackers(Tracking(**tracking)), pytest.fail)
    before = random.getstate()
    following.start(str(tmp_path / "run"))
    following.close()
    assert random.getstate() == before
    assert in_mlflow(tmp_path.name)["run"][1] == losses(tmp_path / "run")


def test_a_refusing_server_costs_no_training_and_leaks_nothing(tmp_path, monkeypatch, capfd):
    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403, explain=f"{os.environ['MLFLOW_TRACKING_URI']} does not know {KEY}")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{server.server_port}")
        assert train(toy_config(tmp_path, tracking={"mlflow": "runs"}), tmp_path / "run")["status"] == "finished"
        server.shutdown()
    shown = "".join(capfd.readouterr()).encode()
    assert b"MLflow failed" in shown and b"403" in shown
    for content in [shown, *(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())]:
        assert b"hunter2" not in content and KEY.encode() not in content


@pytest.mark.parametrize("uri", [None, "sqlite:///mlflow.db"])
@pytest.mark.parametrize("bucket", [False, True])
def test_files_stay_out_of_a_jobs_copy(tmp_path, monkeypatch, tracking, uri, bucket):
    copy = tmp_path / "working_dir_files/_ray_pkg_0"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAYJOBS_STORAGE", "s3://bucket" if bucket else str(tmp_path / "shared"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri or "")
    monkeypatch.delenv("WANDB_DIR")
    mlflow, wandb = trackers(Tracking(**tracking))
    place = tmp_path / ("rayjobs" if bucket else "shared")
    assert (mlflow.uri, wandb.folder) == (f"sqlite:///{place}/mlflow.db", place / "wandb")


@pytest.mark.parametrize("extra", ["mlflow", "wandb"])
def test_a_missing_extra_is_named_before_training(tmp_path, monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(UserError, match=rf'pip install "\.\[{extra}\]"'):
        train(toy_config(tmp_path, tracking={extra: "runs"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_wandb_never_prompts_for_a_key(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(UserError, match="WANDB_API_KEY"):
        trackers(Tracking(wandb="runs"))


def test_an_address_is_not_a_name(tmp_path):
    with pytest.raises(UserError, match="address comes from the environment"):
        train(toy_config(tmp_path, tracking={"mlflow": "http://127.0.0.1:5000"}), tmp_path / "run")
