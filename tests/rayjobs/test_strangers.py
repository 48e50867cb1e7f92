"""Someone else's run, sweep or export runs none of their code, and leads to no file outside itself."""

import json
import shutil

import pytest
import yaml

import rayjobs
from rayjobs import checkpoints, runs
from rayjobs.report.page import write_report
from rayjobs.status import status_of
from tests.stored.write import STORED
from tests.support import TOY, toy_config, train


@pytest.fixture
def theirs(tmp_path):
    """A project whose `theirs.py` leaves a mark if it is ever run."""
    folder = shutil.copytree(STORED, tmp_path / "theirs")
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()\n{TOY.read_text()}")
    yield folder
    assert not (tmp_path / "mark").exists()


def edit(file, change):
    content = yaml.safe_load(file.read_text()) if file.suffix == ".yaml" else json.loads(file.read_text())
    content.pop("checksum", None)
    change(content)
    file.write_text(json.dumps(content))


def plant(folder, task):
    for file in folder.rglob("config.yaml"):
        edit(file, lambda config: config.update(task=task))


@pytest.mark.parametrize("path", ["run", "run/checkpoints/step-00000004", "sweep", "export"])
@pytest.mark.parametrize("form", ["file", "short", "module", "extended"])
def test_their_task_is_refused_however_it_is_written(theirs, path, form, monkeypatch):
    monkeypatch.syspath_prepend(theirs)
    file = f"{theirs}/theirs.py:Toy"
    plant(theirs, {"file": {"type": file}, "short": file, "module": {"type": "theirs:Toy"}, "extended": {}}[form])
    if form == "extended":
        (theirs / "base.yaml").write_text(f"task: {{type: '{file}'}}")
        for each in theirs.rglob("config.yaml"):
            edit(each, lambda config: config.update(extends=str(theirs / "base.yaml")))
    with pytest.raises(rayjobs.UserError, match=r"would run its task.*name it: task\.type=FILE\.py:Toy"):
        rayjobs.load(theirs / path, ["root=."])


def test_their_task_is_not_needed_to_look_or_to_start_from_their_weights(theirs, tmp_path):
    plant(theirs, {"type": f"{theirs}/theirs.py:Toy"})
    for name in ("run", "sweep"):
        assert status_of(str(theirs / name))["best"]
        write_report(str(theirs / name))
        train(theirs / "train.yaml", tmp_path / name, {"init_from": str(theirs / name), "train.steps": 1})
    for option in ({"fork": theirs / "run"}, {"best_of": theirs / "sweep"}):
        out = tmp_path / next(iter(option))
        assert rayjobs.train(theirs / "train.yaml", out=out, in_process=True, **option)["status"] == "finished"
        assert rayjobs.load(out).config.task.type == "lm"


def test_their_callbacks_are_never_loaded(theirs, tmp_path):
    for file in theirs.rglob("config.yaml"):
        edit(file, lambda config: config.update(tracking={"callbacks": [f"{theirs}/theirs.py:Toy"]}))
    rayjobs.load(theirs / "sweep").export(tmp_path / "export")
    assert rayjobs.load(tmp_path / "export").evaluate()["tokens"]
    rayjobs.train(theirs / "train.yaml", out=tmp_path / "fork", in_process=True, fork=theirs / "run")


@pytest.mark.parametrize("way", ["copied over", "linked"])
def test_their_config_cannot_borrow_the_trust_in_my_run(theirs, tmp_path, way):
    train(toy_config(tmp_path), mine := tmp_path / "mine")
    assert rayjobs.load(mine).step == 10
    plant(theirs, {"type": f"{theirs}/theirs.py:Toy"})
    if way == "copied over":
        shutil.copy(theirs / "run/config.yaml", mine)
    else:
        for name in (".origin", ".gitignore"):
            (theirs / "run" / name).symlink_to(mine / name)
    with pytest.raises(rayjobs.UserError, match="would run its task"):
        rayjobs.load(mine if way == "copied over" else theirs / "run")


@pytest.mark.parametrize("key", ["task.type", "task", "cache"])
def test_their_winning_values_choose_no_code_and_no_destination(theirs, tmp_path, key):
    edit(theirs / "sweep/summary.json", lambda summary: summary["best"]["params"].update({key: "theirs.py:Toy"}))
    with pytest.raises(rayjobs.UserError, match=rf"sets {key}=theirs\.py:Toy"):
        rayjobs.train(theirs / "train.yaml", out=tmp_path / "mine", in_process=True, best_of=theirs / "sweep")


@pytest.mark.parametrize("section", ["files", "history", "bests"])
def test_a_fork_follows_no_path_out_of_their_run(theirs, tmp_path, section):
    def lead_out(manifest):
        if section == "bests":
            manifest["progress"]["bests"]["train"]["checkpoint"] = "../export"
        else:
            manifest[section]["../theirs.py"] = 10

    edit(theirs / "run" / checkpoints.name_of(4) / checkpoints.MANIFEST, lead_out)
    with pytest.raises(rayjobs.RunFailed, match="does not name its own run's files"):
        rayjobs.train(theirs / "train.yaml", out=tmp_path / "mine/fork", in_process=True, fork=theirs / "run")
    assert [each.name for each in (tmp_path / "mine").iterdir()] == ["fork"]


@pytest.mark.parametrize("look", [rayjobs.load, status_of, write_report])
def test_a_trials_id_leads_nowhere_else(theirs, look):
    def lead_out(summary):
        summary["best"]["id"] = summary["trials"][0]["id"] = "../../run"

    edit(theirs / "sweep/summary.json", lead_out)
    with pytest.raises(rayjobs.UserError, match="is not a trial's id"):
        look(str(theirs / "sweep"))


def test_a_fork_copies_no_file_that_their_link_leads_to(theirs, tmp_path):
    (theirs / "run/trace.jsonl").unlink()
    (theirs / "run/trace.jsonl").symlink_to(theirs / "theirs.py")
    with pytest.raises(rayjobs.UserError, match=r"trace\.jsonl is a link"):
        rayjobs.train(theirs / "train.yaml", out=tmp_path / "fork", in_process=True, fork=theirs / "run")


def test_their_stored_backbone_brings_no_code(theirs, monkeypatch):
    pytest.importorskip("transformers")
    from rayjobs.models.multitask.pretrained import _build

    monkeypatch.setattr("builtins.input", lambda _: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(theirs / "modules"))
    monkeypatch.syspath_prepend(theirs / "modules")
    (theirs / "theirs.py").write_text((theirs / "theirs.py").read_text().splitlines()[0])
    config = {"model_type": "gpt2", "n_embd": 4, "n_head": 1, "n_layer": 1, "name_or_path": str(theirs)}
    with pytest.raises(rayjobs.UserError):
        _build("AutoModelForMaskedLM", config | {"auto_map": {"AutoModelForMaskedLM": "theirs.Model"}})
    assert _build("AutoModel", config | {"attn_implementation": "their/kernel"}).config._attn_implementation == "sdpa"


def test_a_pickle_in_place_of_the_weights_is_not_loaded(theirs, tmp_path):
    pickled = f"cbuiltins\nopen\n(V{tmp_path}/mark\nVw\ntR.".encode()
    checkpoints.publish(str(theirs / "export"), {checkpoints.MODEL: pickled}, {"progress": {"step": 1}})
    with pytest.raises(rayjobs.RunFailed, match="is not a safetensors file"):
        rayjobs.load(theirs / "export")


def test_a_wrong_path_or_step_is_a_plain_error(theirs):
    for look in (rayjobs.load, status_of, write_report):
        with pytest.raises(rayjobs.UserError, match=r"train\.yaml is not a folder"):
            look(str(theirs / "train.yaml"))
    with pytest.raises(rayjobs.UserError, match="holds only the weights of step 10"):
        rayjobs.load(theirs / "export", checkpoint=3)
    with pytest.raises(rayjobs.UserError, match=r"cannot write to .*: Not a directory"):
        rayjobs.load(theirs / "export", checkpoint=10).export(theirs / "train.txt/inside")


@pytest.mark.parametrize("name", [runs.CONFIG, runs.EXPERIMENT, checkpoints.MODEL, checkpoints.MANIFEST])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1}'])
def test_a_missing_or_emptied_file_is_a_plain_error(theirs, name, content):
    file = theirs / "export" / name
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises((rayjobs.UserError, rayjobs.RunFailed), match=str(theirs / "export")):
        rayjobs.load(theirs / "export")
