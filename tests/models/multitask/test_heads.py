import gzip
import json
from itertools import product

import numpy as np
import pytest
import torch

from rayjobs.data.blocks import Block
from rayjobs.errors import UserError
from rayjobs.models.multitask.heads.classify import trim
from rayjobs.models.multitask.heads.mlm import mask

FILLER = "and so on " * 20
CASES = {  # id: (the context before the answer, the answer, the rest)
    "spaces": ("   it is in ", "new york", " now"),
    "crlf": ("one\r\ntwo\r\n", "three", "\r\nfour"),
    "emoji": ("wow 👨‍🔧 é ", "paris", "."),
    "repeated": ("rome is not ", "rome", " or rome"),
    "narrowed": ("born (", "1895", "-1943)."),
    "far": (FILLER, "the end", " at last"),
    "long": ("so ", FILLER.strip(), " ends"),
}


@pytest.fixture
def tricky(tmp_path):
    def paragraph(name, context, **rest):
        return {"context": context, "qas": [{"id": name, "question": "what is it", **rest}]}

    paragraphs = [
        paragraph(name, "".join(parts), answers=[{"text": parts[1], "answer_start": len(parts[0])}])
        for name, parts in CASES.items()
    ]
    paragraphs.append(paragraph("none", "nothing here", is_impossible=True))
    paragraphs.append(paragraph("wrong", "it is in rome", answers=[{"text": "rome", "answer_start": 3}]))
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return {"qa": tmp_path / "a.json"}


def test_targets_decode_to_the_stated_occurrence(bench, tricky):
    run = bench(tricky, max_length=32, stride=8)
    records, decode = run.records("qa"), run.task.pieces.tokenizer.decode
    found = [
        (decode(ids[second:start]), decode(ids[start : end + 1], skip_special_tokens=False))
        for ids, second, start, end in zip(*map(records.values, ("ids", "second", "start", "end")), strict=True)
    ]
    assert found == [
        ("it is in", "new york"),
        ("one two", "three"),
        ("wow 👨🔧 e", "paris"),
        ("rome is not", "rome"),
        ("born (", "1895"),
        ("so on " + "and so on " * 5 + "and so on", "the end"),
        ("", "[CLS]"),
    ]
    assert records.values("answer") == ["new york", "three", "paris", "rome", "1895", "the end", ""]
    assert records.lengths("ids").max() <= 32
    assert run.notes == {
        "answer is not at its offset in the context": [(9, "wrong")],
        "no window holds the whole answer (task.max_length, task.stride)": [(7, "long")],
        "windows without the answer left out (task.max_length)": [(6, "far")],
    }


def test_ideal_logits_recover_the_gold_answers(bench, tricky):
    run = bench(tricky, max_length=32, stride=8)
    windows = run.records("qa")
    ideal = {tuple(ids): place for ids, *place in zip(*map(windows.values, ("ids", "start", "end")), strict=True)}

    class Oracle(torch.nn.Linear):
        def forward(self, tokens, head):
            rows = tokens.layout.pad(tokens.ids).tolist()
            logits = torch.zeros(len(rows), len(rows[0]), 2)
            for row, ids in enumerate(rows):
                logits[row, ideal.get(tuple(filter(None, ids)), [0, 0]), [0, 1]] = 30
            return logits

    answers = {each["id"]: each["answer"] for each in run.task.predict(Oracle(1, 1), run.block("qa", "predict"))}
    assert answers == {name: parts[1] for name, parts in CASES.items()} | {"none": "", "long": "", "wrong": ""}
    expected = {"f1": 700 / 9, "exact_match": 700 / 9, "loss": 0, "count": 9}
    assert run.metrics(Oracle(1, 1), "qa", 4) == pytest.approx(expected, abs=1e-6)


def test_the_span_loss_is_the_mean_of_two_cross_entropies_without_padding(bench, tricky):
    run = bench(tricky, max_length=32, stride=8)
    model, records, lane, expected = run.model(), run.records("qa"), run.lane("qa"), 0
    torch.nn.init.normal_(model.heads["qa"].weight)
    for row in range(len(records)):
        one = records.take(np.array([row]))
        log_p = model(run.task.collate(one, lane)["tokens"], "qa")[0].log_softmax(0)
        expected -= (log_p[one.array("start")[0], 0] + log_p[one.array("end")[0], 1]).item() / 2
    assert run.task.loss(model, run.task.collate(records, lane), lane).item() == pytest.approx(expected, rel=1e-5)
    assert run.metrics(model, "qa", 3)["loss"] == pytest.approx(expected / len(records), rel=1e-5)


@pytest.mark.parametrize("head", ["qa", "mlm", "match"])
def test_scores_do_not_depend_on_the_batch_size(bench, demo, head):
    run = bench(demo, max_length=20, stride=4)
    model = run.model()
    assert run.metrics(model, head, 3) == pytest.approx(run.metrics(model, head, 64), rel=1e-5)


@pytest.mark.parametrize("head", ["qa", "mlm", "match"])
def test_only_the_head_in_use_gets_a_gradient_also_under_autocast(bench, demo, head):
    run = bench(demo)
    model, lane = run.model().train(), run.lane(head)
    with torch.autocast("cpu", torch.bfloat16):
        loss = run.task.loss(model, run.task.collate(run.records(head).take(np.arange(3)), lane), lane)
    loss.backward()
    assert loss.dtype == torch.float32
    assert {name.split(".")[0] for name, weight in model.heads.named_parameters() if weight.grad is not None} == {head}


def test_masking_follows_the_published_rates():
    rng = np.random.default_rng(0)
    ids = np.tile([2, *[7] * 98, 3], 2000)
    corrupted, selected = mask(ids, np.full(2000, 100), rng.random((3, len(ids))), 0.15, [2, 3], 4, 30_000)
    assert set(ids[selected]) == {7}
    assert np.array_equal(np.delete(corrupted, selected), np.delete(ids, selected))
    assert len(selected) / (98 * 2000) == pytest.approx(0.15, abs=0.003)
    assert [np.mean(corrupted[selected] == each) for each in (4, 7)] == pytest.approx([0.8, 0.1], abs=0.01)


def test_every_sequence_gets_a_changed_token():
    ids = np.tile([2, 7, 8, 3], 500)
    corrupted, selected = mask(ids, np.full(500, 4), np.random.default_rng(0).random((3, 2000)), 0.15, [2, 3], 4, 9)
    assert (corrupted != ids).reshape(500, 4).any(1).all()
    assert set(np.flatnonzero(corrupted != ids)) <= set(selected)


def test_long_text_is_split_and_masks_are_filled_in_order(bench, tmp_path):
    (tmp_path / "a.txt").write_text("a b c d e f g h i j k l m n\n")
    run = bench({"mlm": tmp_path / "a.txt"}, max_length=8, n_best=3)
    assert list(map(run.task.pieces.tokenizer.decode, run.records("mlm").values("ids"))) == [
        "a b c d e f",
        "g h i j k l",
        "m n",
    ]
    model, rows = run.model(), [{"text": "a [MASK] c d e f g [MASK]"}, {"text": ""}, {"text": "[MASK] b"}]
    together = run.task.predict(model, Block(run.sources["mlm"], "predict", rows))
    assert [[len(guesses) for guesses in each["masks"]] for each in together] == [[3, 3], [], [3]]
    alone = run.task.predict(model, Block(run.sources["mlm"], "predict", [{"text": "g [MASK]"}]))[0]["masks"][0]
    assert together[0]["masks"][1] == [each | {"probability": pytest.approx(each["probability"])} for each in alone]


def test_palm_lines_of_ids(bench, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    long = f"2{' 5' * 8};0{' 0' * 8};{' '.join(map(str, range(9)))};0"
    lines = ["2 5 3 6 3;0 0 0 1 1;0 1 2 3 4;0", long, "2 9 3;0 0 0;0 1 2;0", "2 5 3;0 0"]
    (tmp_path / "a.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    scratch = {"vocab": str(tmp_path / "vocab.txt")}
    run = bench({"mlm": tmp_path / "a.gz"}, {"skip_malformed": True}, scratch=scratch, max_length=8)
    assert run.records("mlm").table.to_pylist() == [{"ids": [2, 5, 3, 6, 3], "second": 3}]
    lines = {reason: sorted(line for line, _ in found) for reason, found in run.notes.items()}
    assert lines == {"longer than task.max_length": [2], "malformed": [3, 4]}


def test_a_pair_loses_the_end_of_its_longer_side():
    for first, second, room in product(range(12), range(12), range(1, 12)):
        kept = [first, second]
        while sum(kept) > room:
            kept[kept[0] <= kept[1]] -= 1
        assert trim(first, second, room) == tuple(kept)


def test_labels_mean_the_same_however_they_are_typed(bench, tmp_path):
    rows = ["a,10", "b, 2 ", "c,2.0", "d,Yes", "e,yes", "f,yes", ",Total", "g,", "h " * 9 + ",2"]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    with pytest.raises(UserError, match=r"a\.csv:9: its label '' is not one of 2, 10, yes"):
        bench({"classify": tmp_path / "a.csv"}).records("classify")
    run = bench({"classify": tmp_path / "a.csv"}, {"skip_malformed": True}, max_length=8)
    assert run.records("classify").values("label") == [1, 0, 0, 2, 2, 2, 0]
    assert (run.notes["empty text"], run.notes["longer than task.max_length"]) == ([(8, "")], [(10, "")])


@pytest.mark.parametrize(
    ("head", "source", "message"),
    [
        ("clasify", {}, "Did you mean 'classify'"),
        ("classify", {"columns": {"pair": "text"}}, "reads no 'pair'"),
        ("classify", {}, "two classes or more"),
    ],
)
def test_mistakes_are_named(bench, tmp_path, head, source, message):
    (tmp_path / "a.csv").write_text("text,label\na,1\n")
    with pytest.raises(UserError, match=message):
        bench({head: tmp_path / "a.csv"}, source)
