import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import rayjobs
from rayjobs.config.loading import load_config
from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.records import Records
from rayjobs.errors import UserError
from rayjobs.models import chaincoder
from rayjobs.models.chaincoder import batches, sandbox
from rayjobs.models.chaincoder.description import pooled
from rayjobs.models.chaincoder.readers import Problems, PythonFiles, problem_of
from rayjobs.models.chaincoder.settings import Settings, Source
from rayjobs.models.chaincoder.syntax import to_source
from rayjobs.models.chaincoder.task import ChainCoderTask

needs_sandbox = pytest.mark.skipif(bool(sandbox.unavailable()), reason=str(sandbox.unavailable()))
TINY = {"width": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "max_program_pairs": 20, "min_count": 1}
TINY |= {"positions": 64, "max_example_pairs": 16, "description": {"max_tokens": 8}}


def problem(word="double", code="x * 2", answer=lambda x: x * 2, inputs=range(3, 11)):
    tests = {"inputs": [f"{x}\n" for x in inputs], "outputs": [f"{answer(x)}\n" for x in inputs]}
    return {"question": f"{word} it.", "solutions": [f"x = int(input())\nprint({code})"], "input_output": tests}


ROWS = [problem(), problem("square", "x * x", lambda x: x * x), problem("raise", "x + 1", lambda x: x + 1)]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def encoded(rows, source=None, **settings):
    source = Source(name="s", **source or {})
    task, block = ChainCoderTask(Settings(**TINY | settings), {"s": source}), Block(source, "train", rows)
    task.state = task.fit({"s": task.survey(block)})
    return task, Records.of(task.encode(block)), dict(block.notes.counts)


def read(reader):
    return [item for piece in reader.pieces() for _, item in reader.read(piece)]


def test_folders_and_both_forms_of_json_lines_give_the_same_problem(tmp_path):
    row, folder = ROWS[0], tmp_path / "apps" / "0001"
    folder.mkdir(parents=True)
    (folder / "question.txt").write_text(row["question"], encoding="utf-8-sig")
    (folder / "metadata.json").write_text("{}")
    for field in ("solutions", "input_output"):
        (folder / f"{field}.json").write_text(json.dumps(row[field], indent=1), encoding="utf-8-sig", newline="\r\n")
    as_lines = {side: [each.splitlines() for each in texts] for side, texts in row["input_output"].items()}
    quoted = row | {"solutions": json.dumps(row["solutions"]), "input_output": json.dumps(as_lines)}
    files = Files([str(tmp_path / "apps"), write(tmp_path / "a.jsonl", [row, quoted])], "train").all()
    found = [problem_of(each) for each in read(Problems(files, Source(name="s")))]
    assert len(found) == 3 and len({repr([each.question, each.solutions]) for each in found}) == 1
    assert all([(given, wanted.strip()) for given, wanted in each.examples[:1]] == [("3\n", "6")] for each in found)


def test_python_files_are_decoded_as_python_does(tmp_path):
    for name, content in {"a.py": b"# coding: latin-1\r\nx = '\xe9'\r\n", "b.py": b"x = '\xe9'", "c.txt": b""}.items():
        (tmp_path / name).write_bytes(content)
    files = Files(str(tmp_path), "train").all()
    first, second = read(PythonFiles(files, "s"))
    assert first["code"].endswith("x = 'é'\n") and "encoding" in second.reason
    with pytest.raises(UserError, match=r"sources\.s\.kind=code"):
        Problems(files, Source(name="s"))


def test_whatever_is_dropped_is_counted():
    mixed = problem(inputs=[1, 2, 2, 10**30])
    mixed["solutions"] += ["print 1", "print('far too long to be a target')"]
    rows = [
        mixed,
        problem(inputs=[1, 1]),
        problem() | {"solutions": ""},
        problem() | {"input_output": {"fn_name": "f"}},
    ]
    _, records, notes = encoded(rows)
    assert [records.lengths(name).tolist() for name in ("programs_sizes", "examples_sizes", "inputs")] == [
        [1],
        [2],
        [3],
    ]
    assert sorted(kind for kind, _ in notes) == ["cut"] * 3 + ["skipped"] * 3
    with pytest.raises(UserError, match="records:1: it has 1 inputs and 0 outputs"):
        encoded([problem() | {"input_output": {"inputs": ["1"], "outputs": []}}])


def test_a_long_file_is_cut_between_statements():
    code = "".join(f"print({number})\n" for number in range(20))
    rows = [{"code": code + "print('far too long to be a target')"}, {"code": "print 1"}, {"code": "# nothing"}]
    task, records, notes = encoded(rows, {"kind": "code"})
    parts = [to_source(task.coder.vocabulary.decode(each)) for (each,) in batches.parts(records, "programs")]
    assert len(parts) > 1 and "".join(parts) == code
    assert sorted(kind for kind, _ in notes) == ["cut", "skipped", "skipped"]


@needs_sandbox
def test_preparation_can_drop_failing_programs_and_add_examples():
    row = problem(inputs=[1, 99])
    row["solutions"].insert(0, "print(2)")
    _, records, notes = encoded([row], {"verify": True, "extra_examples": 5})
    assert notes == {("cut", "programs that fail an example"): 1} and records.lengths("programs_sizes") == [1]
    (inputs,), (outputs,) = records.values("inputs"), records.values("outputs")
    assert len(set(inputs)) == 7 and [2 * int(each) for each in inputs] == list(map(int, outputs))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    # No program that was learnt solves the last problem.
    valid = write(folder / "valid.jsonl", [*ROWS, problem("double", "x * 9", lambda x: x * 9)])
    return {
        "cache": str(folder / "cache"),
        "task": {"type": "chaincoder", **TINY, "dropout": 0.05, "sampling": {"k": 3, "temperature": 1.5}},
        "sources": {"s": {"train": write(folder / "train.jsonl", ROWS), "valid": valid}},
        "batch": {"size": 3},
        "curriculum": {
            "io": {"shape": "triangle", "amplitude": 12, "period": 4},
            "code": {"shape": "triangle", "amplitude": 4, "period": 6},
        },
        "optimizer": {"type": "adam", "lr": 8e-3},
        "schedule": {"type": "constant"},
        "train": {"steps": 120, "log_every": 1, "eval_every": 60, "save_every": 60, "trace": True},
    }


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "whole"
    rayjobs.train(config, out=folder, in_process=True)
    return folder


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_batches_are_built_with_the_knobs(run):
    built = [(line["examples_per_problem"], line["programs_per_problem"]) for line in lines(run / "metrics.jsonl")]
    assert built[:6] == [(8, 3), (4, 3), (1, 1), (4, 1), (8, 1), (4, 3)]
    assert built == [(line["knobs"]["io"], line["knobs"]["code"]) for line in lines(run / "trace.jsonl")]


def test_resume_is_exact_across_changes_of_knob(config, tmp_path):
    for name, steps in (("whole", 7), ("parts", 2), ("parts", 7)):
        rayjobs.train(config, [f"train.steps={steps}"], out=tmp_path / name, in_process=True)
    whole, parts = (rayjobs.load(tmp_path / name, checkpoint="last").model.state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)


@needs_sandbox
def test_scores_count_solved_problems_whatever_the_batches(run):
    metrics = rayjobs.load(run, checkpoint="last").evaluate()
    assert (metrics["problems"], metrics["1@3"], metrics["pass@3"]) == (4, 0.75, 0.75)
    assert 1 >= metrics["parses"] >= metrics["runs"] > metrics["passes_shown"] >= metrics["passes_all"] >= 0.25
    assert rayjobs.load(run, ["batch.eval_size=1"], checkpoint="last").evaluate() == pytest.approx(metrics, rel=1e-4)


@needs_sandbox
def test_predict_returns_a_program_that_passes(run):
    given = [{"question": row["question"], "input_output": row["input_output"]} for row in ROWS[:2]]
    first, second, bare = rayjobs.load(run, checkpoint="last").predict([*given, {"question": "square it."}])
    assert (first["program"], first["passes"]) == ("var_0 = int(input())\nprint(var_0 * 2)\n", True)
    assert "var_0 * var_0" in second["program"] and bare["passes"] is None


def test_without_bubblewrap_nothing_runs(run, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(sandbox, "unavailable", sandbox.unavailable.__wrapped__)
    monkeypatch.setattr(sandbox, "_start", None)
    trained = rayjobs.load(run)
    assert set(trained.evaluate()) == {"loss", "perplexity", "accuracy", "tokens", "problems", "parses"}
    assert "No program was run" in caplog.text and "bubblewrap" in caplog.text
    assert trained.predict(ROWS[:1])[0]["passes"] is None
    with pytest.raises(UserError, match="bubblewrap"):
        encoded(ROWS, {"verify": True})


def test_fine_tuning_starts_from_the_pretrained_decoder_and_its_vocabulary(config, tmp_path):
    (tmp_path / "code").mkdir()
    for number, row in enumerate(ROWS):
        (tmp_path / "code" / f"{number}.py").write_text(row["solutions"][0].replace("int(", "float("))
    sources = {"code": {"kind": "code", "train": str(tmp_path / "code"), "valid": str(tmp_path / "code")}}
    rayjobs.train(
        config | {"sources": sources, "curriculum": {}}, ["train.steps=40"], out=tmp_path / "pre", in_process=True
    )
    rayjobs.train(
        config | {"init_from": str(tmp_path / "pre")}, ["train.steps=0"], out=tmp_path / "fine", in_process=True
    )
    before, after = rayjobs.load(tmp_path / "pre"), rayjobs.load(tmp_path / "fine")
    assert before.evaluate()["loss"] < 0.5 and before.model.encoder is None
    assert after.task.state["vocabulary"] == before.task.state["vocabulary"] and "words" in after.task.state
    torch.testing.assert_close(after.model.decoder.state_dict(), before.model.decoder.state_dict(), rtol=0, atol=0)


def test_a_frozen_encoder_is_pooled_over_real_tokens(config, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "double", "square", "it", "."]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    bert.save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    states = bert(torch.tensor([[2, 5, 7, 8, 3]])).last_hidden_state[0].detach().numpy()
    features, cut = pooled("Double it.", str(tmp_path / "bert"), 8)
    np.testing.assert_allclose(features, [states[0], states[4], states.max(0), states.min(0)], atol=1e-6)
    assert not cut and pooled("Double it.", str(tmp_path / "bert"), 4)[1]
    overrides = ["train.steps=3", "task.description.type=pretrained", f"task.description.model={tmp_path / 'bert'}"]
    rayjobs.train(config, overrides, out=tmp_path / "run", in_process=True)
    trained = rayjobs.load(tmp_path / "run")
    assert trained.model.encoder.description.mlp[0].weight.shape == (12, 8)
    assert len(trained.predict(ROWS)) == 3


@pytest.mark.parametrize("file", sorted(Path(chaincoder.__file__).parent.rglob("*.yaml")), ids=lambda file: file.name)
def test_recipes_are_valid(file):
    assert load_config(file).task.type == "chaincoder"
