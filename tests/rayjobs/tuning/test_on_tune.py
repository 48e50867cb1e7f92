"""Sweeps on Ray Tune."""

import json
import signal
import subprocess
import sys
import time

import pytest

import rayjobs
from rayjobs import checkpoints, runs
from tests.rayjobs.tuning.test_policy import outcomes, promoted_sweep, sweep
from tests.support import (
    assert_same_experiment,
    command,
    environment,
    history,
    population_sweep,
    scripted_sweep,
    toy_config,
    trace,
    train,
    write_config,
)


def test_two_worker_trials_share_gangs_and_leave_nothing_behind(ray_cluster, all_cpus_come_free, tmp_path, capsys):

    config = scripted_sweep(tmp_path, [[1], [1.5], [3], ["nan"], [4], [5], [6], ["not a number"]], steps=90, every=10)
    assert all_cpus_come_free(30)
    summary = rayjobs.tune(config, {"resources.workers": 2, "batch.lanes": 2}, out=tmp_path / "sweep")
    assert "2 at a time" in capsys.readouterr().err
    statuses = [trial["status"] for trial in summary["trials"]]
    assert (summary["best"]["id"], statuses[3], statuses[7]) == ("000", "diverged", "failed")
    assert statuses.count("pruned") >= 4
    assert all_cpus_come_free(30)
    for trial in summary["trials"][:7]:
        assert trace(tmp_path / "sweep/trials" / trial["id"])[-1]["step"] == trial["step"]
    assert runs.read_summary(str(tmp_path / "sweep/trials/000"))["workers"] == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_survives_a_lost_worker_a_signal_and_a_kill(ray_cluster, all_cpus_come_free, tmp_path, workers):
    curves = [[1], [2], [3], [0.5], [4], [0.25, 9, 9, 9, 0.125, 9], [5], [6]]
    config = scripted_sweep(tmp_path, curves, steps=90, every=10)
    config["batch"]["lanes"], config["train"]["save_every"], config["task"]["dropout"] = 2, 7, 0.1
    undisturbed = outcomes(sweep(config, tmp_path / "undisturbed")[0])
    config["task"] |= {"sleep": 0.01, "signal_at": {"15": "SIGKILL"}, "markers": str(tmp_path)}
    config["resources"]["workers"], config["search"]["concurrency"] = workers, 1
    file, out = write_config(tmp_path / "sweep.yaml", config), tmp_path / "sweep"

    def interrupt(trial, step, how):
        line = [sys.executable, "-m", "rayjobs", "tune", file, "--out", out]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=environment(ray_cluster)) as driver:
            while driver.poll() is None and not (out / "trials" / trial / checkpoints.name_of(step)).exists():
                time.sleep(0.01)
            driver.send_signal(how)
            return driver.communicate()[1], driver.returncode

    said, code = interrupt("003", 10, signal.SIGINT)
    assert (code, "To resume: rayjobs tune" in said) == (130, True), said
    assert ("trial 000 lost its worker" if workers == 1 else "trial 000: restarted on 2 worker(s)") in said
    assert runs.read_summary(str(out))["trials"][3]["status"] in ("stopped", "pruned")
    assert interrupt("005", 40, signal.SIGKILL)[1] == -signal.SIGKILL
    assert all_cpus_come_free(60)

    paused = (out / "trials/003/metrics.jsonl").read_text()
    summary = rayjobs.tune(file, out=out)
    assert [(each["params"], each["status"], each["step"], each["value"]) for each in summary["trials"]] == undisturbed
    assert (out / "trials/003/metrics.jsonl").read_text() == paused
    for trial in ("000", "005"):
        assert history(out / "trials" / trial) == [
            pytest.approx(line, rel=1e-5) for line in history(tmp_path / "undisturbed/trials" / trial)
        ]
    # The best score and its checkpoint are one moment, also to another process.
    assert (summary["best"]["id"], summary["best"]["step"], "best evaluation" in summary["ranking"]) == (
        "005",
        50,
        True,
    )
    assert json.loads(command("eval", out).stdout)["score"] == 0.125


def test_a_trial_promoted_on_another_gang_equals_a_straight_run(ray_cluster, tmp_path):
    config = promoted_sweep(tmp_path)
    assert rayjobs.tune(config, {"resources.workers": 2}, out=tmp_path / "sweep")["best"]["id"] == "000"
    train(tmp_path / "sweep/best.yaml", tmp_path / "straight")
    assert_same_experiment(tmp_path / "sweep/trials/000", tmp_path / "straight")


def test_a_sweep_with_no_finite_score_fails_and_names_no_winner(ray_cluster, tmp_path):
    file = write_config(tmp_path / "sweep.yaml", scripted_sweep(tmp_path, [["nan"], ["inf"]], steps=1))
    done = command("tune", file, "search.concurrency=1", "--out", tmp_path / "sweep", env=ray_cluster)
    assert (done.returncode, "no trial finished (2 diverged)" in done.stderr, "best" in done.stderr) == (1, True, False)
    summary = runs.read_summary(str(tmp_path / "sweep"))
    assert (summary["status"], summary["best"], (tmp_path / "sweep/best.yaml").exists()) == ("failed", None, False)


def test_a_bug_in_every_trial_is_shown_once(ray_cluster, tmp_path, capsys):
    config = toy_config(
        tmp_path, search={"trials": 50, "concurrency": 1, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}}
    )
    with pytest.raises(rayjobs.RunFailed, match=r"(?s)\(4 failed\), so the sweep stopped early.*the toy's own bug$"):
        rayjobs.tune(config, {"task.fail_at": 2}, out=tmp_path / "sweep")
    assert "own bug" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("resources", "wanted"), [({"accelerator_type": "none"}, "accelerator_type:none"), ({"cpus": 5}, "5 CPU")]
)
def test_an_impossible_request_is_refused_at_once(ray_cluster, tmp_path, resources, wanted):
    with pytest.raises(
        rayjobs.UserError,
        match=rf"wanted 1 worker\(s\) of .*{wanted}.*only 0 fit. The cluster has 1 node\(s\) with 4 CPU",
    ):
        rayjobs.train(toy_config(tmp_path, resources=resources), out=tmp_path / "run")


def test_a_population_in_two_slots_replays(ray_cluster, tmp_path):
    summary = rayjobs.tune(population_sweep(tmp_path), {"search.concurrency": 2}, out=tmp_path / "sweep")
    assert summary["best"]["parent"]
    assert train(tmp_path / "sweep/best.yaml", tmp_path / "again")["best"]["value"] == summary["best"]["value"]
