"""What holds for all workloads, checked on each one's starter project."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch

import rayjobs
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.engine.engine import Engine
from rayjobs.errors import Stopped
from rayjobs.preview import as_text, preview
from tests.support import assert_same_run, assert_same_weights, history, trace, train, train_on

SHORT = {
    "train.steps": 12,
    "train.eval_every": 6,
    "train.log_every": 1,
    "train.trace": True,
    "batch.lanes": 2,
    "resources.cpus": 1,
}
# Adam would blow the rounding of a gradient near zero up to a whole step.
PLAIN_SGD = SHORT | {"optimizer": {"type": "sgd", "lr": 0.02}, "train.ema": 0.5}

every_workload = pytest.mark.parametrize("name", workloads.built_in())


@pytest.fixture(scope="module")
def two_workers(gangs):
    with gangs(2) as started:
        yield started[2]


def stopping_at(monkeypatch, steps):
    """Have the process send itself SIGTERM during each of these steps."""
    step = Engine._step

    def signalled(self, pause):
        if self.progress.step + 1 in steps:
            signal.raise_signal(signal.SIGTERM)
        return step(self, pause)

    monkeypatch.setattr(Engine, "_step", signalled)


def assert_two_workers_equal_one(gang, config, folder, settings):
    train(config, folder / "one", settings)
    report = train_on(gang, config, folder / "two", settings)
    assert (report.status, report.error) == ("finished", None)
    assert trace(folder / "two") == trace(folder / "one")
    assert_same_weights(folder / "two", folder / "one", tolerance=1e-5)
    one, two = ([line["loss"] for line in history(folder / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)


@every_workload
def test_resume_is_exact_and_workers_do_not_matter(name, starter, two_workers, tmp_path, monkeypatch):
    config = starter(name) / "train.yaml"
    train(config, tmp_path / "whole", SHORT)
    with monkeypatch.context() as patched:
        stopping_at(patched, (3, 8, 11))
        for _ in range(3):
            with pytest.raises(Stopped):
                train(config, tmp_path / "parts", SHORT)
        train(config, tmp_path / "parts", SHORT)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")

    assert_two_workers_equal_one(two_workers, config, tmp_path, PLAIN_SGD)


def test_workers_do_not_matter_to_a_pretrained_encoder_or_a_classifier_on_it(starter, two_workers, tmp_path):
    assert_two_workers_equal_one(two_workers, starter("limu") / "pretrain.yaml", tmp_path / "encoder", PLAIN_SGD)
    frozen = {"init_from": str(tmp_path / "encoder/one"), "task.mode": "frozen"}
    assert_two_workers_equal_one(two_workers, starter("limu") / "train.yaml", tmp_path, PLAIN_SGD | frozen)


@every_workload
def test_a_starter_checks_trains_evaluates_predicts_and_exports(name, starter, tmp_path):
    project = starter(name)
    assert "search" in as_text(preview(load_config(project / "sweep.yaml")))
    best = train(project / "train.yaml", tmp_path / "run", {"train.steps": 12, "train.eval_every": 6})["best"]
    loaded = rayjobs.load(tmp_path / "run")
    assert loaded.evaluate()[best["metric"]] == pytest.approx(best["value"], rel=1e-6)
    predictions = loaded.predict(next(project.glob("predict.*")))
    assert json.loads(json.dumps(predictions))
    loaded.export(tmp_path / "export")
    assert rayjobs.load(tmp_path / "export").predict(next(project.glob("predict.*"))) == predictions


@pytest.mark.cuda
@every_workload
def test_on_a_gpu_a_starter_trains_resumes_and_predicts(name, starter, tmp_path, monkeypatch):
    config = starter(name) / "train.yaml"
    train(config, tmp_path / "whole", SHORT)
    with monkeypatch.context() as patched, pytest.raises(Stopped):
        stopping_at(patched, (5,))
        train(config, tmp_path / "parts", SHORT)
    train(config, tmp_path / "parts", SHORT)
    assert history(tmp_path / "parts")[-1]["loss"] == pytest.approx(
        history(tmp_path / "whole")[-1]["loss"], rel=0.05, abs=0.05
    )
    loaded = rayjobs.load(tmp_path / "parts")
    assert next(loaded.model.parameters()).device == torch.device("cuda", 0)
    assert loaded.predict(next(starter(name).glob("predict.*")))


@pytest.mark.parametrize("recipe", sorted((workloads.PACKAGE / "models").glob("*/*.yaml")), ids=lambda path: path.stem)
def test_recipes_are_valid(recipe):
    assert load_config(recipe).task.type == recipe.parent.name


def test_the_core_names_no_workload():
    core = [file for file in Path(workloads.PACKAGE).rglob("*.py") if "models" not in file.parts]
    names = re.compile(rf"models\.({'|'.join(workloads.built_in())})|chaincoder|limu|multitask", re.IGNORECASE)
    assert len(core) > 20
    assert not [file.name for file in core if names.search(file.read_text())]
