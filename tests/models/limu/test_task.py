from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import rayjobs
from rayjobs.config.loading import load_config
from rayjobs.data.randomness import key_of
from rayjobs.errors import UserError
from rayjobs.models.limu.labels import class_names, class_scores, last_tickets
from rayjobs.models.limu.recordings import Recording
from rayjobs.models.limu.settings import LabelSettings, MaskSettings, Source
from rayjobs.models.limu.task import NORMALIZATION, masked, normalize
from tests.support import assert_same_weights, history

REPO = Path(__file__).parents[3]
DATA = REPO.parent / "shared/data"
FROZEN = ["task.mode=frozen", "train.steps=6"]


@pytest.fixture(scope="module")
def project(starter):
    return starter("limu")


def train(config, out, *overrides):
    return rayjobs.train(config, ["resources.cpus=1", *overrides], out=out, in_process=True)


@pytest.fixture(scope="module")
def encoder(project, tmp_path_factory):
    out = tmp_path_factory.mktemp("encoder")
    train(project / "pretrain.yaml", out, "train.steps=60", "train.eval_every=30")
    return out


def test_recordings_are_parsed_once_to_prepare_them_and_then_never(project, tmp_path, monkeypatch):
    parsed, parse = [], Recording.of_table
    monkeypatch.setattr(Recording, "of_table", lambda file, *rest: parsed.append(file) or parse(file, *rest))
    for out in ("one", "two"):
        train(project / "train.yaml", tmp_path / out, "train.steps=1", f"cache={tmp_path}/cache")
        assert sorted(parsed) == sorted(map(str, project.glob("recordings/*.csv")))


def test_normalisation_follows_the_paper():
    found = normalize(np.array([[9.8, 0, -4.9, 1, 2, 3, 3, 0, 4]]), **NORMALIZATION)
    np.testing.assert_allclose(found, [[1, 0, -0.5, 1, 2, 3, 0.6, 0, 0.8]], atol=1e-5)


def test_a_window_is_zeroed_replaced_or_left_as_a_whole():
    windows = np.random.default_rng(0).uniform(2, 3, (2000, 40, 3)).astype(np.float32)
    batch = masked(windows, MaskSettings(replace_prob=0.5), np.random.default_rng(1))
    kinds = Counter()
    for window, inputs, steps, targets in zip(windows, *batch.values(), strict=True):
        assert np.array_equal(targets, window[steps])
        assert np.array_equal(np.delete(inputs, steps, 0), np.delete(window, steps, 0))
        [kind] = set(np.ceil(inputs[steps]).ravel().tolist())
        kinds[kind] += 1 / 2000
    assert dict(kinds) == pytest.approx({0: 0.8, 1: 0.1, 3: 0.1}, abs=0.025)


@pytest.mark.parametrize(
    ("sizes", "settings", "kept"),
    [
        ([7332] * 6, {"rate": 0.01}, [73] * 6),
        ([7200] * 7, {"rate": 0.01}, [72] * 7),
        ([5, 95], {"rate": 0.5}, [5, 5]),
        ([100], {"rate": 0.29, "balanced": False}, [29]),
    ],
)
def test_the_label_rate_keeps_the_known_counts(sizes, settings, kept):
    pieces = [(str(name), key_of(name, index)) for name, size in enumerate(sizes) for index in range(size)]
    last = last_tickets(pieces, LabelSettings(**settings), "s")
    assert list(Counter(name for name, ticket in pieces if ticket <= last[name]).values()) == kept


def test_classes_keep_the_given_order_and_one_spelling():
    assert class_names({"10", "9", "sit", "walk"}, [Source(classes=["walk", "fly", "sit"])]) == [
        "walk",
        "sit",
        "9",
        "10",
    ]
    with pytest.raises(UserError, match="'Walk' and 'walk' differ only in case"):
        class_names({"walk", "sit", "Walk"}, [])


def test_scores_match_a_worked_example():
    scores = class_scores(np.array([[3, 1, 0], [2, 4, 0], [0, 0, 0]]), "abc")
    assert scores["accuracy"] == 0.7
    assert scores["macro_f1"] == pytest.approx((2 / (5 / 3 + 4 / 3) + 2 / (5 / 4 + 6 / 4)) / 2)
    assert scores["confusion"]["b"] == {"a": 2, "b": 4, "c": 0}


def test_pretraining_learns_and_its_validation_masks_never_move(encoder):
    first, last = [line["valid/loss"] for line in history(encoder) if "valid/loss" in line]
    assert last < first
    other = rayjobs.load(encoder, ["batch.eval_size=5", "seed=9", "task.mask.ratio=0.9"])
    assert other.evaluate("valid")["loss"] == pytest.approx(last, rel=1e-5)


def test_a_frozen_classifier_keeps_the_encoder_and_labels_a_recording_at_another_rate(project, encoder, tmp_path):
    train(
        project / "train.yaml",
        tmp_path,
        *FROZEN,
        f"init_from={encoder}",
        "train.steps=80",
        "optimizer.lr=0.03",
        "seed=5",
    )
    run, parent = rayjobs.load(tmp_path), rayjobs.load(encoder)
    torch.testing.assert_close(run.model.encoder.state_dict(), parent.model.encoder.state_dict(), atol=0, rtol=0)
    assert run.task.state["trained_on"] == parent.task.state["trained_on"]
    assert run.evaluate("test")["accuracy"] > 0.9
    predicted = run.predict(project / "predict.csv")
    assert [each["label"] for each in predicted] == np.repeat(["sit", "walk", "run", "stand"], 3).tolist()
    assert (predicted[-1]["start"], predicted[-1]["end"], predicted[-1]["pieces"]) == (22, 24, ["stand"] * 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.split.seed=1", "had task.split.seed=3431"),
        ("task.split.by=window", "had task.split.by=subject"),
        ("task.encoder.layers=3", "had task.encoder.layers=2"),
        ("sources.people.train={project}/recordings/person-[1-8].csv", "trained on other windows"),
        ("sources.people.valid={project}/recordings/*.csv", "trained on other windows"),
        ("task.mode=raw", "has none"),
        ("task.labels.rate=0.001", "keeps no label of the 288"),
        ("init_from=null", "needs a trained encoder"),
    ],
)
def test_a_classifier_that_could_mislead_is_refused(project, encoder, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train(project / "train.yaml", tmp_path, *FROZEN, f"init_from={encoder}", override.format(project=project))


def test_evaluation_refuses_a_split_that_has_moved(project, encoder):
    with pytest.raises(UserError, match=r"task\.split differs"):
        rayjobs.load(encoder, ["task.split.seed=1"]).evaluate("test")
    with pytest.raises(UserError, match="has changed since the run"):
        rayjobs.load(encoder, [f"sources.people.train={project}/recordings/person-[1-8].csv"]).evaluate("test")


def test_transfer_allows_other_data(project, encoder, tmp_path):
    overrides = [*FROZEN, f"init_from={encoder}", "task.split.seed=1", "task.transfer=true"]
    assert train(project / "train.yaml", tmp_path, *overrides)["status"] == "finished"


def test_a_training_subject_in_the_validation_files_is_refused(project, tmp_path):
    with pytest.raises(UserError, match=r"is also in sources\.people\.train"):
        train(project / "train.yaml", tmp_path, f"sources.people.valid={project}/recordings/*.csv")


@pytest.mark.parametrize("mode", ["pretrain", "frozen", "joint", "raw"])
def test_resume_is_exact(project, encoder, tmp_path, mode):
    overrides = [
        f"task.mode={mode}",
        "schedule={type: constant, warmup: 0}",
        "batch.lanes=2",
        "train.eval_every=3",
        "train.log_every=1",
    ]
    overrides += [f"init_from={encoder}"] * (mode == "frozen")
    for out, steps in ("whole", 9), ("resumed", 3), ("resumed", 9):
        train(project / "train.yaml", tmp_path / out, *overrides, f"train.steps={steps}")
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")
    assert history(tmp_path / "resumed") == history(tmp_path / "whole")


def test_the_uci_recipes_agree_on_the_data():
    pretrain, classify = (load_config(REPO / f"models/limu/uci-{name}.yaml") for name in ("pretrain", "classify"))
    assert pretrain.main.model_dump() == classify.main.model_dump()
    assert (pretrain.task.split, pretrain.task.encoder) == (classify.task.split, classify.task.encoder)


@pytest.mark.skipif(not (DATA / "uci-har").exists(), reason="needs the UCI arrays and the authors' weights")
def test_the_published_weights_get_their_known_score(tmp_path):
    summary = train(REPO / "models/limu/uci-published.yaml", tmp_path / "run", f"root={DATA}", f"cache={tmp_path}")
    assert summary["sources"]["uci"]["records"] == 6 * 16
    scores = rayjobs.load(tmp_path / "run").evaluate("test")
    assert (scores["count"], round(scores["accuracy"], 3)) == (1260, 0.918)
