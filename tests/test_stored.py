"""Folders that an earlier version wrote. Floats are compared loosely, since processors sum in different orders."""

import json
import shutil

import pytest

import rayjobs
from rayjobs import runs
from rayjobs.config.loading import load_config
from rayjobs.report.page import write_report
from rayjobs.status import status_of
from tests.stored.write import LINE, STOP_AT, STORED
from tests.support import history, trace, train

EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_holds(found, expected):
    """A later version may report more."""
    assert {key: found.get(key) for key in expected} == {
        key: pytest.approx(value, rel=1e-3) if isinstance(value, float) else value for key, value in expected.items()
    }


def test_the_run_resumes_to_its_known_result(stored):
    assert_holds(status_of(str(stored / "run")), {"status": "stopped", "step": STOP_AT})
    before = (stored / "run/metrics.jsonl").read_text()
    assert train(stored / "train.yaml", stored / "run")["status"] == "finished"
    assert (stored / "run/metrics.jsonl").read_text().startswith(before)
    for name, lines in (("history", history(stored / "run")), ("trace", trace(stored / "run"))):
        for line, expected in zip(lines, EXPECTED[name], strict=True):
            assert_holds(line, expected)


def test_the_export_scores_and_predicts_as_it_did(stored):
    model = rayjobs.load(stored / "export")
    assert_holds(model.evaluate(), EXPECTED["valid"])
    assert_holds(model.predict([LINE])[0], EXPECTED["predicted"])


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_the_best_model_has_the_score_that_was_stored(stored, name):
    best = status_of(str(stored / name))["best"]
    assert rayjobs.load(stored / name).evaluate()["perplexity"] == pytest.approx(best["value"], rel=1e-3)
    write_report(str(stored / name))
    assert "Validation perplexity" in (stored / name / "report.html").read_text()


def test_the_sweep_extends(stored, ray_cluster):
    before = runs.read_summary(str(stored / "sweep"))["trials"]
    after = rayjobs.tune(stored / "sweep.yaml", {"search.trials": 3}, out=stored / "sweep")["trials"]
    for trial, expected in zip(after[:2], before, strict=True):  # a pruned trial may be promoted
        assert_holds(trial, expected if expected["status"] == "finished" else {"params": expected["params"]})
    assert after[2]["status"] in ("finished", "pruned")
    assert len({trial["params"]["optimizer.lr"] for trial in after}) == 3


@pytest.mark.parametrize(
    ("forgotten", "change", "shown"),
    [
        ("schedule.factor", {"schedule.factor": 0.1}, r"schedule\.factor: 0\.5 -> 0\.1"),
        ("task.cell", {"task.cell": "gru"}, r"task\.cell: lstm -> gru"),
        ("data.", {"data.block_kb": 1}, r"data\.block_kb: 256\.0 -> 1"),
        ("sources.town.ratio", {"sources.town.ratio": 2}, r"sources\.town\.ratio: 1(\.0)? -> 2"),
        ("curriculum.length.unit", {"curriculum.length.unit": "epochs"}, r"length\.unit: steps -> epochs"),
    ],
)
def test_a_setting_that_came_later_counts_as_its_default(stored, forgotten, change, shown):
    settings = runs.read_experiment(str(stored / "run"))["settings"]
    older = {key: value for key, value in settings.items() if not key.startswith(forgotten)}
    assert len(older) < len(settings)

    def resume(overrides):
        config = load_config(stored / "train.yaml", overrides)
        runs.refuse_changes("run", older, runs.settings_of(config), config=config)

    resume({})
    with pytest.raises(rayjobs.UserError, match=shown):
        resume(change)
    with pytest.raises(rayjobs.UserError, match=r"optimizer\.each\.main\.lr: unset -> 0\.001"):
        resume({"optimizer.each.main.lr": 0.001})  # a default, in a section that the user added


def test_they_stay_small():
    files = [file for file in STORED.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    assert sum(file.stat().st_size for file in files) < 200_000
