"""`ray job submit` on Ray's real autoscaler."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import rayjobs
from rayjobs import runs
from rayjobs.status import status_of
from tests.pages import commands, write_files
from tests.support import (
    TOY,
    assert_same_experiment,
    assert_same_run,
    numbered,
    toy_config,
    train,
    write_config,
    write_lines,
)

pytestmark = pytest.mark.ray


@pytest.fixture
def project(tmp_path):
    """A user's project, with a task of their own and only relative paths."""
    folder = tmp_path / "project"
    write_lines(folder / "data/a.txt", numbered(50))
    write_lines(folder / "data/valid.txt", numbered(11))
    (folder / "models.py").write_text(TOY.read_text())
    config = toy_config(
        tmp_path, batch={"lanes": 2}, train={"steps": 400, "save_every": 25, "log_every": 5}, optimizer={"lr": 0.05}
    )
    del config["cache"]
    config |= {
        "task": {"type": "models.py:Toy", "dropout": 0.2},
        "sources": {"a": {"train": "data/a.txt", "valid": "data/valid.txt"}},
    }
    write_config(folder / "train.yaml", config)
    search = {"space": {"optimizer.lr": {"grid": [0.5, 0.2, 0.01]}}, "scheduler": "none", "concurrency": 2}
    write_config(folder / "sweep.yaml", {"extends": "train.yaml", "search": search})
    return folder


def summary(folder):
    return runs.read_summary(str(folder))


def processes(rehearsal, argument):
    """The processes of this cluster, and of no other, that were given an argument."""
    import psutil  # Ray's own copy

    found = psutil.process_iter(["cmdline", "environ"])
    ours = [each for each in found if (each.info["environ"] or {}).get("RAY_TMPDIR") == rehearsal.reach["RAY_TMPDIR"]]
    return [each for each in ours if argument in each.info["cmdline"]]


def kill_node(rehearsal, place):
    """Kill the raylet and the workers of the node that a summary names, as the loss of its machine would."""
    import psutil

    node = next(node for node in rehearsal.workers() if node[-8:] in place)
    (raylet,) = processes(rehearsal, f"--node_id={node}")
    for process in [*raylet.children(recursive=True), raylet]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_job_grows_the_cluster_loses_a_node_and_is_unchanged(rehearsal, project, tmp_path):
    assert not rehearsal.workers()
    job = rehearsal.submit(
        project, "train", "train.yaml", "resources.workers=[1,5]", "task.sleep=0.03", "--out", "runs/elastic"
    )
    out = rehearsal.storage / "runs/elastic"
    found = rehearsal.until(lambda: (now := summary(out)).get("workers") == 2 and now["step"] >= 25 and now, job)
    # Nodes that shared a folder would each have deleted the driver's copy of the project, to unpack their own.
    drivers = processes(rehearsal, "runs/elastic")
    assert {Path(f"/proc/{each.pid}/cwd/train.yaml").exists() for each in drivers} == {True}
    kill_node(rehearsal, found["nodes"][1])
    assert rehearsal.outcome(job) == "SUCCEEDED", rehearsal.log(job)
    log = rehearsal.log(job)
    assert ("1 to 2 worker(s)" in log, "restarted on" in log, len(log.splitlines()) < 30) == (True, True, True), log
    train(project / "train.yaml", tmp_path / "undisturbed")
    assert_same_experiment(out, tmp_path / "undisturbed")
    assert not list(Path(rehearsal.reach["RAY_TMPDIR"]).glob("**/working_dir_files/*/runs"))
    rehearsal.until(lambda: not rehearsal.workers(), seconds=90)


def test_a_sweep_loses_a_node_and_is_unchanged(rehearsal, project, tmp_path):
    job = rehearsal.submit(project, "tune", "sweep.yaml", "task.sleep=0.01", "train.steps=200")
    out = rehearsal.storage / "runs/sweep"
    kill_node(
        rehearsal, rehearsal.until(lambda: (now := summary(out / "trials/000")).get("step") and now["nodes"][0], job)
    )
    assert rehearsal.outcome(job) == "SUCCEEDED", rehearsal.log(job)
    assert "trial 000 lost its worker" in rehearsal.log(job)
    assert [trial["status"] for trial in summary(out)["trials"]] == ["finished"] * 3
    train(project / "train.yaml", tmp_path / "undisturbed", {"optimizer.lr": 0.5, "train.steps": 200})
    assert_same_run(out / "trials/000", tmp_path / "undisturbed")
    named = {"task.type": f"{project}/models.py:Toy", "root": str(project)}
    assert rayjobs.load(out, named).evaluate()["loss"] == summary(out)["best"]["value"]


def test_a_bug_fails_the_job_and_is_not_retried(rehearsal, project):
    job = rehearsal.submit(project, "tune", "sweep.yaml", "task.fail_at=2", "resources.gpus=1", "--out", "buggy")
    assert rehearsal.outcome(job) == "FAILED"
    assert rehearsal.log(job).count("ZeroDivisionError: the toy's own bug") == 1
    gpu_nodes = [node[-8:] for node, each in rehearsal.workers().items() if each["resources_total"].get("GPU")]
    trials = [summary(rehearsal.storage / f"buggy/trials/00{number}") for number in range(3)]
    assert [(trial["status"], trial["restarts"], trial["nodes"][0][-9:-1]) for trial in trials] == [
        ("failed", 0, *gpu_nodes)
    ] * 3
    rehearsal.until(lambda: not rehearsal.workers(), seconds=90)


def test_a_gpu_job_lands_on_a_gpu_node_saves_when_it_drains_and_stops(rehearsal, project):
    settings = [
        "resources.gpus=1",
        "task.sleep=0.02",
        "train.steps=1e6",
        "train.save_every=1e6",
        "train.eval_every=1e6",
    ]
    job = rehearsal.submit(project, "train", "train.yaml", *settings, "--out", "gpu")
    out = rehearsal.storage / "gpu"
    rehearsal.until(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text(), job)
    ((node, details),) = [
        (node, each) for node, each in rehearsal.workers().items() if node[-8:] in summary(out)["nodes"][0]
    ]
    assert details["resources_total"]["GPU"] == 1

    # Beside it, one job gives up waiting for that GPU, and another's driver is killed.
    waiting = rehearsal.submit(
        project, "train", "train.yaml", "resources.gpus=1", "resources.wait=5s", "--out", "waits"
    )
    doomed = rehearsal.submit(project, "train", "train.yaml", *settings[1:], "--out", "doomed")
    rehearsal.until(lambda: summary(rehearsal.storage / "doomed").get("nodes"), doomed)
    assert rehearsal.outcome(waiting) == "FAILED"
    assert "of waiting for 1 worker(s) of 1 CPU + 1 GPU each to start" in rehearsal.log(waiting)
    for process in processes(rehearsal, "doomed"):
        process.kill()
    rehearsal.until(lambda: list(rehearsal.workers()) == [node], job, seconds=75)
    assert status_of(str(rehearsal.storage / "doomed"))["status"] == "stopped"

    rehearsal.ray(
        "drain-node",
        "--node-id",
        node,
        "--reason",
        "DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message",
        "test",
        "--deadline-remaining-seconds",
        600,
    )
    drained = rehearsal.until(lambda: summary(out).get("checkpoint"), job, seconds=30)
    rehearsal.ray("job", "stop", job)
    assert rehearsal.outcome(job) == "STOPPED"
    assert "is draining, so a checkpoint" in rehearsal.log(job)
    assert summary(out)["status"] == "stopped"
    assert summary(out)["checkpoint"] > drained
    rehearsal.until(lambda: not rehearsal.workers(), seconds=90)


def test_what_cannot_work_fails_in_the_logs_first_lines(rehearsal, project):
    job = rehearsal.submit(project, "train", "train.yaml", "resources.cpus=3", "--out", "big")
    assert rehearsal.outcome(job) == "FAILED"
    assert "wanted 1 worker(s) of 3 CPU each, and only 0 fit" in rehearsal.log(job)

    train(project / "train.yaml", project / "runs/old", {"train.steps": 1})
    with open(project / "runs/old/large", "wb") as file:
        file.truncate(150 << 20)
    (project / ".gitignore").write_text("a.txt\n")
    job = rehearsal.submit(project, "train", "train.yaml", "--out", "missing")
    assert rehearsal.outcome(job) == "FAILED"
    assert "data/a.txt. It did not travel with the job" in "".join(rehearsal.log(job).splitlines()[:5])


def test_a_job_runs_from_this_checkout(rehearsal, starter):
    config = starter("lm") / "train.yaml"
    job = rehearsal.submit(Path(__file__).parents[2], "train", config, "train.steps=3", "--out", "checkout")
    assert rehearsal.outcome(job) == "SUCCEEDED", rehearsal.log(job)
    assert summary(rehearsal.storage / "checkout")["step"] == 3
    assert list(Path(rehearsal.reach["RAY_TMPDIR"]).glob("ray/session_latest/**/rayjobs/models/lm/task.py"))


def test_the_tutorials_job(rehearsal, tmp_path):
    write_files("tutorial.md", tmp_path)
    subprocess.run([sys.executable, "make_data.py"], cwd=tmp_path, check=True)
    (job,) = [arguments for program, *arguments in commands("tutorial.md") if program == "ray"]
    log = rehearsal.ray(*job, cwd=tmp_path)
    summary = runs.read_summary(str(rehearsal.storage / "runs/job"))
    assert (summary["status"], len(summary["trials"])) == ("finished", 8), log
    assert summary["best"]["value"] > 0.8
    assert f"{rehearsal.storage}/runs/job" in log
