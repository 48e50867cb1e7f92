"""Whole runs in this process."""

import json
from pathlib import Path

import pytest
import torch

import rayjobs
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.models import multitask
from rayjobs.preview import preview

SMALL = ["task.scratch.width=16", "task.scratch.layers=1", "resources.cpus=1"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    workloads.write_starter("multitask", folder := tmp_path_factory.mktemp("project"))
    return folder


@pytest.fixture
def train(project, tmp_path):
    def train(name, *overrides):
        summary = rayjobs.train(project / "train.yaml", [*SMALL, *overrides], out=tmp_path / name, in_process=True)
        return summary, rayjobs.load(tmp_path / name, checkpoint="last")

    return train


def changed(before, after):
    theirs = after.model.state_dict()
    names = [name for name, weight in before.model.state_dict().items() if not torch.equal(weight, theirs[name])]
    return {name.removeprefix("heads.").split(".")[0] for name in names}


def test_a_head_of_weight_zero_stays_as_initialised(train):
    mix = ["sources.questions.ratio=9", "sources.text.ratio=1", "sources.pairs.ratio=0", "batch.lanes=2"]
    _, start = train("start", *mix, "train.steps=0")
    summary, end = train("end", *mix, "train.steps=30")
    assert end.config.optimizer.weight_decay > 0
    assert [source["batches"] for source in summary["sources"].values()] == [54, 6, 0]
    assert changed(start, end) == {"backbone", "qa", "mlm"}
    assert torch.equal(start.model.backbone.pooler.weight, end.model.backbone.pooler.weight)


@pytest.mark.parametrize(("text", "pairs", "stretch"), [(0.4, 0.4, 1.8), (2.0, 0.8, 3.8)])
def test_the_main_source_gets_its_epochs_whatever_the_ratios(train, text, pairs, stretch):
    ratios = [f"sources.text.ratio={text}", f"sources.pairs.ratio={pairs}"]
    summary, _ = train("run", *ratios, "sources.questions.limit=80", "train.steps=null", "train.epochs=2")
    assert summary["sources"]["questions"]["batches"] == 10
    assert summary["step"] == pytest.approx(10 * stretch, abs=1)


def test_sources_share_a_head_each_at_its_own_batch_size(train, tmp_path):
    (tmp_path / "more.csv").write_text("text,pair,label\n" + "a,b,2\nc,d,0\n" * 6)
    more = [f"sources.more={{head: match, train: {tmp_path}/more.csv, batch: {{size: 3}}}}"]
    _, run = train("run", *more, "train.steps=12", "train.trace=true")
    trace = [json.loads(line) for line in (tmp_path / "run/trace.jsonl").read_text().splitlines()]
    sizes = {(line["source"], len(line["records"])) for line in trace}
    assert sizes == {("questions", 16), ("text", 16), ("pairs", 16), ("more", 3)}
    assert list(run.model.heads) == ["qa", "mlm", "match"]
    assert list(run.predict([{"text": "a", "pair": "b"}], "pairs")[0]["probabilities"]) == ["0", "1", "2"]


def test_a_new_head_starts_from_another_run_s_backbone_and_tokeniser(train, tmp_path):
    _, parent = train("parent", "train.steps=3")
    (tmp_path / "a.csv").write_text("text,label\nnew words,x\nother words,y\n")
    config = {
        "task": {"type": "multitask", "scratch": parent.config.task.scratch.model_dump()},
        "sources": {"a": {"head": "classify", "train": str(tmp_path / "a.csv")}},
        "init_from": {"run": str(tmp_path / "parent"), "part": "backbone"},
        "train": {"steps": 0},
        "cache": str(tmp_path / "cache"),
    }
    rayjobs.train(config, ["resources.cpus=1"], out=tmp_path / "child", in_process=True)
    child = rayjobs.load(tmp_path / "child", checkpoint="last")
    assert child.task.state["tokenizer"] == parent.task.state["tokenizer"]
    assert torch.equal(child.model.backbone.words.weight, parent.model.backbone.words.weight)
    assert child.predict(["new words"])[0]["label"] in ("x", "y")


def test_no_window_for_any_answer_names_the_length_setting(train, tmp_path):
    row = {"question": "what", "context": "a b c d e f g h", "answer": "b c d e f g"}
    (tmp_path / "long.jsonl").write_text(json.dumps(row))
    with pytest.raises(rayjobs.UserError, match=r"task\.max_length"):
        train("run", f"sources.questions.train={tmp_path}/long.jsonl", "task.max_length=8")


def test_a_project_saved_on_windows_previews_the_same(project, tmp_path):
    (tmp_path / "data").mkdir()
    for file in [project / "train.yaml", *(project / "data").glob("*.*.*")]:
        (tmp_path / file.relative_to(project)).write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    clean, windows = (preview(load_config(folder / "train.yaml"))["sources"] for folder in (project, tmp_path))
    assert windows == clean
    assert [source["records"] for source in windows.values()] == [1200, 300, 600]


def test_the_starter_learns_every_head(project, tmp_path):
    rayjobs.train(project / "train.yaml", ["resources.cpus=1"], out=tmp_path, in_process=True)
    metrics = rayjobs.load(tmp_path, checkpoint="last").evaluate("test")
    assert metrics["f1"] > 90
    assert metrics["pairs/accuracy"] > 0.8
    assert metrics["text/loss"] < 3.2  # guessing among its 150 pieces costs 5


@pytest.mark.parametrize(
    "recipe", sorted(Path(multitask.__file__).parent.glob("**/*.yaml")), ids=lambda path: path.name
)
def test_the_recipes_are_valid(recipe):
    assert workloads.make_task(load_config(recipe)).metric in ("f1", "accuracy")
