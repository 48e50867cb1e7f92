"""Promise 1: kill a run at any moment, run the same command again, and nothing differs."""

import errno
import json
import random
import shutil
import signal
import struct
import time
from itertools import chain

import pytest
from tensorboardX.proto.event_pb2 import Event

import rayjobs
from rayjobs import checkpoints, runs, storage
from rayjobs.config.loading import load_config
from rayjobs.data.planner import Planner
from rayjobs.locks import Lock
from rayjobs.preview import as_text, preview
from tests.support import (
    assert_same_run,
    assert_same_weights,
    exit_code,
    history,
    numbered,
    rich_config,
    start_training,
    toy_config,
    trace,
    train,
    weights,
    write_lines,
)


def signalled(config, folder, signals):
    return config | {
        "task": config["task"]
        | {"signal_at": {str(step): name for step, name in signals.items()}, "markers": str(folder)}
    }


@pytest.mark.parametrize(
    "kills", [[8], [12], [7, 19], [1]], ids=["mid-epoch", "at an epoch's end", "twice", "before any save"]
)
def test_sigkill_then_identical_losses_and_weights(tmp_path, kills):
    config = rich_config(tmp_path)
    train(config, tmp_path / "reference")
    config = signalled(config, tmp_path, dict.fromkeys(kills, "SIGKILL"))
    for _ in kills:
        assert exit_code(start_training(config, tmp_path / "run")) == -signal.SIGKILL
    assert train(config, tmp_path / "run")["status"] == "finished"
    assert_same_run(tmp_path / "run", tmp_path / "reference")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_at_the_next_step(tmp_path, name):
    config = rich_config(tmp_path, save_every=1000)
    train(config, tmp_path / "reference")
    config = signalled(config, tmp_path, {20: name})
    assert exit_code(start_training(config, tmp_path / "run")) == 128 + getattr(signal, name)
    summary = runs.read_summary(str(tmp_path / "run"))
    assert (summary["status"], summary["step"], summary["checkpoint"]) == ("stopped", 20, checkpoints.name_of(20))
    train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_kills_at_random_moments_while_saving_every_step(tmp_path):
    config, out = rich_config(tmp_path, steps=150, save_every=1), tmp_path / "run"
    train(config, tmp_path / "reference")
    rng, kills = random.Random(0), 0
    for attempt in range(1, 11):
        process = start_training(config, out)
        while process.is_alive() and max(checkpoints.folders(str(out)), default=0) < 10 * attempt:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        kills += exit_code(process) == -signal.SIGKILL
    assert kills == 10
    train(config, out)
    assert_same_run(out, tmp_path / "reference")


@pytest.mark.parametrize("damaged", ["model.safetensors", "training.safetensors", "rayjobs.json"])
def test_a_damaged_checkpoint_is_named_and_never_starts_the_run_over(tmp_path, capsys, damaged):
    config, out = rich_config(tmp_path), tmp_path / "run"
    train(config, tmp_path / "reference")
    train(config, out)
    newest = out / checkpoints.name_of(30) / damaged
    newest.write_bytes(newest.read_bytes()[:-20])
    train(config, out)
    assert str(newest) in capsys.readouterr().err
    assert_same_run(out, tmp_path / "reference")

    for file in out.glob(f"checkpoints/*/{damaged}"):
        file.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(rayjobs.RunFailed, match="no usable checkpoint"):
            train(config, out)
        shutil.rmtree(out / "checkpoints", ignore_errors=True)
    assert history(out) == history(tmp_path / "reference")


def test_a_changed_digit_in_a_manifest_is_noticed(tmp_path, capsys):
    config, out = rich_config(tmp_path), tmp_path / "run"
    train(config, out)
    manifest = out / checkpoints.name_of(30) / checkpoints.MANIFEST
    manifest.write_text(manifest.read_text().replace('"examples": 2', '"examples": 3'))
    train(config, out)
    assert f"{manifest} is damaged: its checksum differs; going back to step 25" in capsys.readouterr().err


def test_losing_the_best_checkpoint_does_not_lose_the_run(tmp_path, capsys):
    config = toy_config(tmp_path, train={"steps": 6, "eval_every": 1, "metric": "score", "mode": "min"})
    config["task"]["scores"] = [1, 2]
    train(config, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / checkpoints.name_of(1))
    assert train(config, tmp_path / "run", {"train.steps": 8})["best"]["step"] == 7
    assert "the best so far is forgotten" in capsys.readouterr().err


def test_resuming_seeks_and_replays_nothing(tmp_path, monkeypatch):
    config = toy_config(tmp_path, {"a": 500}, train={"steps": 1000, "log_every": 500, "trace": False})
    train(config, tmp_path / "run")
    planned, next_step = [], Planner.next_step
    monkeypatch.setattr(Planner, "next_step", lambda self: planned.append(self.position.step) or next_step(self))
    train(config, tmp_path / "run", {"train.steps": 1002})
    assert planned == [1000, 1001]


def test_schedule_and_patience_carry_on(tmp_path):
    config = toy_config(
        tmp_path,
        schedule={"type": "linear", "warmup": 5},
        train={"steps": 12, "eval_every": 2, "patience": 3, "metric": "score", "mode": "min"},
    )
    config["task"] |= {"scores": [5, 4, 4.1, 4.2, 4.3, 1], "every": 2}
    train(config, tmp_path / "reference")
    config = signalled(config, tmp_path, {9: "SIGINT"})
    assert exit_code(start_training(config, tmp_path / "run")) == 130
    summary = train(config, tmp_path / "run")
    assert (summary["status"], summary["step"], summary["best"]["step"], summary["best"]["value"]) == (
        "finished",
        10,
        4,
        4,
    )
    assert history(tmp_path / "run") == history(tmp_path / "reference")
    assert [line["lr"] for line in history(tmp_path / "run")][3:7] == pytest.approx([0.4, 0.5, 0.5, 0.5 * 6 / 7])


def test_retention_keeps_the_best_and_the_last(tmp_path):
    config = toy_config(
        tmp_path, train={"steps": 12, "eval_every": 1, "save_every": 1, "keep": 1, "metric": "score", "mode": "max"}
    )
    config["task"]["scores"] = [1] * 8 + [2, 1]
    config, out = signalled(config, tmp_path, {10: "SIGTERM"}), tmp_path / "run"
    assert exit_code(start_training(config, out)) == 143
    summary = train(config, out)
    assert checkpoints.folders(str(out)) == [9, 12]
    assert [rayjobs.load(out / path).step for path in (summary["best"]["checkpoint"], summary["checkpoint"])] == [9, 12]

    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    train(config, tmp_path / "child", {"init_from": str(out), "train.steps": 0})
    assert all((weights(tmp_path / "child")[name] == each).all() for name, each in weights(out, 9).items())
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before


def test_init_from_loads_a_part_and_refuses_what_does_not_fit(tmp_path):
    train(toy_config(tmp_path), tmp_path / "parent")
    config = toy_config(tmp_path, {"other": 9}, init_from=str(tmp_path / "parent"), train={"steps": 0})
    with pytest.raises(rayjobs.UserError, match=r"heads\.other\.weight is missing"):
        train(config, tmp_path / "child")
    with pytest.raises(rayjobs.UserError, match=r"body\.weight is \[64, 8\], not \[64, 4\]"):
        train(config, tmp_path / "child", {"init_from.part": "body", "task.width": 4})
    train(config, tmp_path / "child", {"init_from.part": "body"})
    assert (weights(tmp_path / "child")["body.weight"] == weights(tmp_path / "parent")["body.weight"]).all()

    shutil.rmtree(tmp_path / "parent")
    assert train(config, tmp_path / "child", {"init_from.part": "body", "train.steps": 2})["step"] == 2


def test_a_full_disk_names_the_path_and_the_last_good_step(tmp_path, monkeypatch):
    config, write = rich_config(tmp_path, eval_every=1000), storage.write
    train(config, tmp_path / "reference")

    def limited(path, content, **options):
        if f"{checkpoints.name_of(15)}/training" in path:
            raise OSError(errno.ENOSPC, "No space left on device", path)
        write(path, content, **options)

    with (
        monkeypatch.context() as patched,
        pytest.raises(rayjobs.RunFailed, match=r"step-00000015/training.*No space.*at step 10"),
    ):
        patched.setattr(storage, "write", limited)
        train(config, tmp_path / "run")
    assert runs.read_summary(str(tmp_path / "run"))["status"] == "failed"
    train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_a_bucket_that_fails_for_a_while_is_tried_again(tmp_path, monkeypatch, capsys):
    write, failures = storage.write, [OSError("the server is away")]

    def flaky(path, content, **options):
        if failures and path.endswith("training.safetensors"):
            raise failures.pop()
        write(path, content, **options)

    monkeypatch.setattr(storage, "write", flaky)
    monkeypatch.setattr("rayjobs.engine.recorder.is_uri", lambda path: True)
    assert train(toy_config(tmp_path), tmp_path / "run")["checkpoint"] == checkpoints.name_of(10)
    assert "and will try for 300 s: the server is away" in capsys.readouterr().err


def test_reusing_a_folder(tmp_path, capsys):
    config, out = signalled(toy_config(tmp_path), tmp_path, {4: "SIGTERM"}), tmp_path / "run"
    assert exit_code(start_training(config, out)) == 143
    before = (out / "config.yaml").read_text(), (out / "summary.json").read_text()
    with pytest.raises(rayjobs.UserError, match=r"optimizer\.lr: 0\.5 -> 0\.1"):
        train(config, out, {"optimizer.lr": 0.1})
    with pytest.raises(rayjobs.UserError, match=r"curriculum\.scale: unset -> 2"):
        train(config, out, {"curriculum.scale": 2})
    with pytest.raises(rayjobs.UserError, match="cannot be shortened"):
        train(config, out, {"train.steps": 8})
    write_lines(tmp_path / "a.txt", numbered(51))
    with pytest.raises(rayjobs.UserError, match=r"sources\.a\.train: 50 records .* -> 51 records"):
        train(config, out)
    assert ((out / "config.yaml").read_text(), (out / "summary.json").read_text()) == before

    moved = write_lines(tmp_path / "moved/renamed.txt", numbered(50))
    assert train(config, out, {"sources.a.train": moved, "train.log_every": 2, "train.keep": 3})["step"] == 10
    assert train(config, out, {"sources.a.train": moved, "train.steps": 14})["step"] == 14
    assert "extending from 10 to 14 steps: from here on, the learning rate" in capsys.readouterr().err


def test_a_folder_has_one_writer_and_is_never_someone_elses(tmp_path):
    config = toy_config(tmp_path)
    lock = Lock(str(tmp_path / "run/.lock"))
    with pytest.raises(rayjobs.UserError, match="in use by another rayjobs"):
        train(config, tmp_path / "run")
    lock.close()
    assert train(config, tmp_path / "run")["status"] == "finished"
    with pytest.raises(rayjobs.UserError, match="not a rayjobs run's"):
        train(config, tmp_path)


def test_each_step_is_logged_once_with_a_late_source(tmp_path):
    config = toy_config(tmp_path, {"a": 50, "late": 13}, batch={"lanes": 2}, train={"steps": 15, "save_every": 5})
    config["sources"]["late"]["ratio"] = {"shape": "stages", "values": [0, 1], "lengths": [9]}
    config, out = signalled(config, tmp_path, {8: "SIGKILL"}), tmp_path / "run"
    assert exit_code(start_training(config, out)) == -signal.SIGKILL
    train(config, out)
    assert [(line["step"], "loss/late" in line) for line in history(out)] == [
        (step, step >= 10) for step in range(1, 16)
    ]

    content, events = next(out.glob("events.out.tfevents*")).read_bytes(), []
    while content:
        (size,) = struct.unpack_from("<Q", content)
        events.append(Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    tagged = [(event.step, "loss/late" in {value.tag for value in event.summary.value}) for event in events[1:]]
    assert tagged == [(step, step >= 10) for step in range(1, 16)]
    assert '"name":"late"' in (out / "report.html").read_text()


def test_a_cycle_of_sources_survives_resume_and_follows_its_plan(tmp_path):
    config = toy_config(tmp_path, {"a": 200, "b": 200}, batch={"lanes": 2}, train={"steps": 18, "eval_every": 3})
    for name, values in (("a", [1, 0]), ("b", [0, 1])):
        config["sources"][name]["ratio"] = {"shape": "stages", "values": values, "lengths": [4, 2], "repeat": True}
    config, out = signalled(config, tmp_path, {4: "SIGTERM", 5: "SIGTERM"}), tmp_path / "run"
    assert [exit_code(start_training(config, out)) for _ in range(3)] == [143, 143, 0]
    assert sorted({line["step"] for line in trace(out) if line["source"] == "b"}) == [5, 6, 11, 12, 17, 18]
    assert [line["source"] for line in trace(out)] == list(chain(*preview(load_config(config))["mix"]["plan"]))
    assert "ratios count lanes" in as_text(preview(load_config(config)))
    for name, count in (("a", 96), ("b", 48)):
        assert len({number for line in trace(out) if line["source"] == name for number in line["records"]}) == count
    assert {line["valid/count"] for line in history(out) if "valid/count" in line} == {42}


def test_checkpoints_can_be_timed(tmp_path):
    config = toy_config(tmp_path, train={"steps": 4, "save_every": "0s", "keep": 9})
    train(config, tmp_path / "often")
    train(config, tmp_path / "seldom", {"train.save_every": "2h"})
    assert [checkpoints.folders(str(tmp_path / name)) for name in ("often", "seldom")] == [[1, 2, 3, 4], [4]]


def test_the_stored_config_repeats_the_run_and_holds_no_absolute_path(tmp_path):
    train(rich_config(tmp_path, steps=6) | {"root": str(tmp_path)}, tmp_path / "run")
    train(tmp_path / "run/config.yaml", tmp_path / "again")
    assert_same_weights(tmp_path / "run", tmp_path / "again")
    stored = [*tmp_path.glob("run/**/*.json"), *tmp_path.glob("cache/**/*.json"), tmp_path / "run/config.yaml"]
    assert not [file for file in stored if str(tmp_path) in file.read_text()]
    assert all(json.loads(file.read_text())["format"] == 1 for file in stored[:-1])


def test_a_copied_run_runs_no_code_unless_the_task_is_named(tmp_path):
    config = toy_config(tmp_path)
    summary = train(config, tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with pytest.raises(rayjobs.UserError, match=r"would run its task.*task\.type="):
        rayjobs.load(tmp_path / "copy")
    assert (
        rayjobs.load(tmp_path / "copy", {"task.type": config["task"]["type"]}).evaluate()["loss"]
        == summary["best"]["value"]
    )
