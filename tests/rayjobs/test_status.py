import fcntl
import json
import os
import shutil
import signal
import threading
from contextlib import closing

import pytest

from rayjobs import runs, storage
from rayjobs.errors import RunFailed, UserError
from rayjobs.locks import Lock
from rayjobs.status import as_text, status_of
from tests.rayjobs.tuning.test_policy import sweep
from tests.support import exit_code, read_lines, scripted_sweep, start_training, toy_config, train

RUNNING = {"status": "running", "step": 250, "steps": 1000, "seconds": 50.0, "best": None, "restarts": 2}


def test_a_finished_run(tmp_path):
    train(toy_config(tmp_path, train={"eval_every": 2}), tmp_path / "run")
    lines = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if "valid/loss" in line]
    value, step = min((line["valid/loss"], line["step"]) for line in lines)
    status = json.loads(json.dumps(status_of(str(tmp_path / "run"))))
    assert status["best"] == {"metric": "loss", "mode": "min", "value": value, "step": step}
    assert [status[key] for key in ("status", "step", "seconds_left", "error")] == ["finished", 10, None, None]
    assert f"loss {value:.5g} (step {step})" in as_text(status)


def test_a_failed_run_shows_its_error_and_no_control_characters(tmp_path):
    with pytest.raises((RunFailed, ZeroDivisionError)):
        train(toy_config(tmp_path), tmp_path / "run", {"task.fail_at": 3})
    assert status_of(str(tmp_path / "run"))["status"] == "failed"
    assert "the toy's own bug" in as_text(status_of(str(tmp_path / "run")))
    runs.update_summary(str(tmp_path / "run"), {"error": "naïve\x1b[2J\nsecond"})
    assert as_text(status_of(str(tmp_path / "run"))).endswith("last error: naïve\\x1b[2J\nsecond")


def test_time_left_follows_the_pace_so_far(tmp_path):
    runs.update_summary(str(tmp_path), RUNNING)
    with closing(Lock(f"{tmp_path}/.lock")):
        status = status_of(str(tmp_path))
    assert (status["status"], status["seconds_left"], status["restarts"]) == ("running", 150, 2)
    assert "250 of 1,000" in as_text(status) and "about 2m30s left" in as_text(status)


def test_a_killed_run_is_stopped_and_looking_changes_nothing(tmp_path):
    out, kill = tmp_path / "run", {"task.signal_at": {"5": "SIGKILL"}, "task.markers": str(tmp_path)}
    assert exit_code(start_training(toy_config(tmp_path), out, kill)) == -signal.SIGKILL
    for _ in ("with its lock file", "as a copy without"):
        before = sorted(os.listdir(out))
        assert status_of(str(out))["status"] == "stopped"
        assert "the same command resumes" in as_text(status_of(str(out)))
        assert sorted(os.listdir(out)) == before and runs.read_summary(str(out))["status"] == "running"
        (out / ".lock").unlink(missing_ok=True)


def test_a_look_in_progress_fools_no_reader_and_turns_no_writer_away(tmp_path):
    runs.update_summary(str(tmp_path), RUNNING)
    with open(tmp_path / ".lock", "w") as look:
        fcntl.flock(look, fcntl.LOCK_SH)
        assert status_of(str(tmp_path))["status"] == "stopped"
        threading.Timer(0.02, look.close).start()
        with closing(Lock(f"{tmp_path}/.lock")):
            assert status_of(str(tmp_path))["status"] == "running"


def test_a_run_that_is_still_preparing_its_data(tmp_path):
    with closing(Lock(f"{tmp_path}/.lock")):
        status = status_of(str(tmp_path))
    assert (status["status"], status["step"], status["seconds_left"]) == ("running", 0, None)
    assert "not started" in as_text(status)


def test_a_new_phase_shows_the_best_of_the_one_before(tmp_path):
    best = {"metric": "perplexity", "mode": "min", "value": 58.5, "step": 200}
    runs.update_summary(str(tmp_path), RUNNING | {"phases": {"first": best}})
    assert status_of(str(tmp_path))["best"] == best


def test_a_sweep_live_killed_and_resumed(tmp_path):
    config, out = scripted_sweep(tmp_path, [[6, 6, 6], [5, 5, 5], [4, 4, 4], [3, 2]], steps=2), tmp_path / "sweep"
    config["search"]["reduction"] = 2
    policy, _ = sweep(config, out, kill_during="002")
    policy.trials[2].losses = 1
    policy.trials[2].save(str(out))
    runs.update_summary(str(out), policy.summarise("stopped") | {"status": "running", "seconds": 60})
    with closing(Lock(f"{out}/.lock")):
        live = status_of(str(out))
        assert status_of(f"{out}/trials/002")["status"] == "running"
    assert (live["trials"], live["running"]) == ({"finished": 1, "pruned": 1, "running": 1}, {"002": 1})
    assert (live["best"]["id"], live["best"]["value"], live["seconds_left"], live["restarts"]) == ("001", 5, 60, 1)
    assert "3 of 4" in as_text(live) and "trial 002 at 1" in as_text(live)

    assert status_of(str(out))["trials"] == {"finished": 1, "pruned": 1, "stopped": 1}
    assert status_of(str(out))["status"] == status_of(f"{out}/trials/002")["status"] == "stopped"

    sweep(config, out)
    done = status_of(str(out))
    assert (done["status"], done["best"]["id"], done["best"]["value"]) == ("finished", "003", 2)
    shutil.rmtree(out / "trials")
    assert status_of(str(out))["best"] == done["best"]


def test_a_bucket_cannot_be_probed_so_its_summary_is_believed():
    filesystem, inside = storage.locate("mock://status/run")
    filesystem.create_dir(inside)
    runs.update_summary("mock://status/run", RUNNING)
    assert "running (updated" in as_text(status_of("mock://status/run/"))


def test_what_is_not_a_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a run or a sweep"):
        status_of(str(tmp_path / "missing"))
    (tmp_path / "summary.json").write_text('{"format": 1, "sta')
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        status_of(str(tmp_path))
