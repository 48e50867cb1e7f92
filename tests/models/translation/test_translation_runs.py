"""Whole runs, in this process."""

import json
import math
from pathlib import Path

import pytest
from torch.testing import assert_close

import rayjobs
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.errors import UserError
from rayjobs.preview import as_text, preview

RECIPES = Path(workloads.__file__).parent / "models" / "translation"
TINY = {"type": "translation", "width": 8, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "bleu": "never"}


def corpus(folder, sources, targets, end="\n"):
    """A config for these pairs, whose source file has no final line end."""
    (folder / "a.src").write_bytes(end.join(sources).encode())
    (folder / "a.tgt").write_bytes("".join(f"{line}\n" for line in targets).encode())
    files = {"src": "a.src", "tgt": "a.tgt"}
    config = {"root": str(folder), "cache": str(folder / "cache"), "task": TINY, "batch": {"size": 1}}
    return config | {"sources": {"pairs": {"train": files, "valid": files}}, "train": {"epochs": 1, "log_every": 1}}


def train(config, folder, *overrides):
    return rayjobs.train(config, overrides, out=folder, in_process=True)


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_pairs_over_the_limit_are_counted_and_losing_them_all_names_the_setting(tmp_path):
    config = corpus(tmp_path, ["a b"] * 20, ["c d e"] * 15 + ["c d e " * 4] * 5)
    summary = train(config, tmp_path / "some", "task.max_length=5", "batch.size=2", "batch.lanes=2")
    assert summary["status"] == "finished"
    assert (summary["sources"]["pairs"]["records"], summary["sources"]["pairs"]["skipped"]) == (15, 5)
    assert [math.isfinite(loss) for loss in losses(tmp_path / "some")] == [True] * 8
    with pytest.raises(UserError, match=r"20 skipped.*task\.max_length"):
        train(config, tmp_path / "none", "task.max_length=2")


def test_odd_characters_leave_six_pairs_to_train_and_score(tmp_path):
    sources, targets = ([f"{side} {number}" for number in range(1, 7)] for side in ("source", "target"))
    sources[1], targets[4] = "source\u20282", "target\f5"
    summary = train(corpus(tmp_path, sources, targets, end="\r\n"), tmp_path / "run")
    assert (summary["step"], summary["sources"]["pairs"]["skipped"]) == (6, 0)
    assert rayjobs.load(tmp_path / "run").evaluate()["sentences"] == 6


def test_the_preview_reports_blank_sides_with_their_lines(tmp_path):
    config = corpus(tmp_path, ["s1", "", "s3", "s4", "s5", "s6"], ["t1", "t2", "t3", "", "t5", "t6"])
    found = preview(load_config(config, ()))
    assert (found["sources"]["pairs"]["records"], found["sources"]["pairs"]["skipped"]) == (4, 2)
    assert all(place in as_text(found) for place in ("a.src:2", "a.src:4"))


def test_accumulation_equals_one_batch_when_target_lengths_differ(tmp_path):
    config = corpus(tmp_path, [f"a {number}" for number in range(8)], ["b c"] * 4 + ["c b " * 20] * 4)
    plain = "task.dropout=0", "optimizer.type=sgd", "optimizer.lr=0.5", "batch.size=8", "batch.sort=true"
    for lanes in (1, 2):
        train(config, tmp_path / f"{lanes}", *plain, f"batch.lanes={lanes}")
    assert losses(tmp_path / "1") == pytest.approx(losses(tmp_path / "2"))
    assert_close(*(rayjobs.load(tmp_path / lanes).model.state_dict() for lanes in "12"))


def test_held_out_pairs_of_a_table_are_scored_whole(tmp_path):
    pytest.importorskip("sacrebleu")
    config = corpus(tmp_path, [], [])
    (tmp_path / "a.tsv").write_text("en\tde\n" + "".join(f"a {number}\tb {number}\n" for number in range(9)))
    config["sources"] = {"pairs": {"train": "a.tsv", "columns": {"src": "en", "tgt": "de"}, "holdout": 3}}
    summary = train(config, tmp_path / "run", "task.bleu=always", "train.metric=bleu", "train.steps=1")
    assert (summary["sources"]["pairs"]["records"], summary["best"]["metric"]) == (6, "bleu")
    assert rayjobs.load(tmp_path / "run").evaluate()["sentences"] == 3


def test_the_starter_learns_to_translate_unseen_sentences(tmp_path):
    workloads.write_starter("translation", tmp_path)
    train(tmp_path / "train.yaml", tmp_path / "run", "task.bleu=never", "resources.cpus=1")
    found = rayjobs.load(tmp_path / "run").predict(tmp_path / "corpus/test.src")
    references = (tmp_path / "corpus/test.tgt").read_text().splitlines()
    assert sum(each["translation"] == text for each, text in zip(found, references, strict=True)) >= 90


@pytest.mark.parametrize("recipe", ["multi30k.yaml", "multi30k-sweep.yaml", "wmt-base.yaml", "starter/sweep.yaml"])
def test_recipes_are_valid(recipe):
    assert load_config(RECIPES / recipe, ()).task.type == "translation"
