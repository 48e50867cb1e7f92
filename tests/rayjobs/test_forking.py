import shutil

import pytest

import rayjobs
from rayjobs import checkpoints, storage
from tests.support import assert_same_run, history, toy_config, train

CHANGED = {"optimizer.lr": 0.01, "sources.b.ratio": 3, "curriculum.scale": 2}


@pytest.fixture
def config(tmp_path):
    """Of a parent that has finished in `parent`."""
    settings = {"steps": 12, "eval_every": 3, "save_every": 1, "keep": 12, "ema": 0.5}
    config = toy_config(tmp_path, {"a": 50, "b": 13}, optimizer={"type": "adam", "lr": 0.1}, train=settings)
    config["task"]["dropout"] = 0.2
    train(config, tmp_path / "parent")
    return config


def fork(config, parent, step, out, overrides=()):
    return rayjobs.train(config, overrides, out=out, in_process=True, fork=parent / checkpoints.name_of(step))


def test_a_fork_that_changes_nothing_equals_its_parent(config, tmp_path):
    fork(config, tmp_path / "parent", 5, tmp_path / "fork")
    assert_same_run(tmp_path / "fork", tmp_path / "parent")


def test_a_fork_changes_course_and_its_config_repeats_it(config, tmp_path):
    before = {file: file.read_bytes() for file in (tmp_path / "parent").rglob("*") if file.is_file()}
    fork(config, tmp_path / "parent", 5, tmp_path / "fork", CHANGED)
    assert {file: file.read_bytes() for file in before} == before
    assert history(tmp_path / "fork")[:5] == history(tmp_path / "parent")[:5]
    after = [(line["lr"], line["ratio/b"], line["curriculum/scale"]) for line in history(tmp_path / "fork")[5:]]
    assert after == [(0.01, 3, 2)] * 7

    fork(config, tmp_path / "fork", 8, tmp_path / "second", {"optimizer.lr": 0.01})
    assert [line["ratio/b"] for line in history(tmp_path / "second")] == [1] * 5 + [3] * 3 + [1] * 4
    train(tmp_path / "second/config.yaml", tmp_path / "again")
    assert_same_run(tmp_path / "again", tmp_path / "second")


def test_the_same_command_resumes_a_fork_even_if_its_copy_was_cut_short(config, tmp_path, monkeypatch):
    fork(config, tmp_path / "parent", 5, tmp_path / "reference", CHANGED)
    write = storage.write

    def cut_short(path, content, **options):
        if path.endswith("00000005/training.safetensors"):
            raise KeyboardInterrupt
        write(path, content, **options)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(storage, "write", cut_short)
        fork(config, tmp_path / "parent", 5, tmp_path / "fork", CHANGED)
    fork(config, tmp_path / "parent", 5, tmp_path / "fork", CHANGED)
    assert_same_run(tmp_path / "fork", tmp_path / "reference")
    shutil.rmtree(tmp_path / "parent")
    assert fork(config, tmp_path / "parent", 5, tmp_path / "fork", CHANGED | {"train.steps": 14})["step"] == 14
    with pytest.raises(rayjobs.UserError, match="different experiment"):
        fork(config, tmp_path / "parent", 5, tmp_path / "fork", CHANGED | {"optimizer.lr": 0.5})


def test_what_cannot_change_is_refused(config, tmp_path):
    with pytest.raises(rayjobs.UserError, match=r"(?s)batch\.size: 8 -> 4.*A fork can change optimizer\.lr"):
        fork(config, tmp_path / "parent", 5, tmp_path / "fork", {"batch.size": 4})
    with pytest.raises(rayjobs.UserError, match="is no fork"):
        fork(config, tmp_path / "parent", 5, tmp_path / "parent")
    with pytest.raises(rayjobs.UserError, match="seed cannot change in mid-run"):
        train(config | {"changes": [{"step": 2, "set": {"seed": 1}}]}, tmp_path / "other")
