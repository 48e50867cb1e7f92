"""The task and its network, without the engine."""

import math
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from torch.testing import assert_close

from rayjobs.data.blocks import Block
from rayjobs.data.records import Records
from rayjobs.data.vocabulary import BOS, EOS, PAD, UNK
from rayjobs.errors import UserError
from rayjobs.models.translation import task as translation
from rayjobs.models.translation.network import Sentences
from rayjobs.models.translation.settings import Settings, Source
from rayjobs.task import Lane

SIZES = {"width": 16, "heads": 2, "encoder_layers": 2, "decoder_layers": 2, "dropout": 0, "subwords": {"size": 40}}
PAIRS = {
    "a cat": "eine Katze",
    "a dog runs, and a cat sits on a mat.": "ein Hund rennt, und eine Katze sitzt.",
    "no": "nein, nein und nochmals nein!",
    "a cat runs": "eine Katze rennt",
    "a dog sits on a cat": "ein Hund sitzt auf einer Katze",
    "dogs": "Hunde",
}
BLOCK = Block(Source(), "valid", [{"src": source, "tgt": target} for source, target in PAIRS.items()])


def lane(final=False):
    return Lane(Source(), "valid", np.random.default_rng(0), final=final)


def build(steps=0, **keys):
    torch.manual_seed(0)
    task = translation.TASK(Settings(**SIZES | keys), {})
    task.state = task.fit({"pairs": task.survey(BLOCK)})
    model, records = task.build_model(), Records.of(task.encode(BLOCK))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        task.loss(model, task.collate(records, lane()), lane()).backward()
        optimizer.step()
    return task, model.eval(), records


@pytest.fixture(scope="module")
def half_trained():
    """Unsure enough that beams differ, and trained enough that they end."""
    return build(steps=25)


def log_probabilities(model, source, prefix):
    """One sentence through the whole network: no batch, no padding and no cache."""
    source, prefix = (Sentences.of(np.array(ids), np.array([len(ids)])) for ids in (source, [BOS, *prefix]))
    return (model(model.encode(source), prefix) @ model.embedding.weight.T).log_softmax(1)


def plain_search(model, source, limit, beam, penalty):
    """Ranks every continuation of every hypothesis, and runs on where the real search sees no hope."""
    alive, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = [
            (total + log_p, [*tokens, word])
            for total, tokens in alive
            for word, log_p in enumerate(log_probabilities(model, source, tokens)[-1].tolist())
            if word not in (PAD, UNK, BOS) and (tokens or word != EOS)
        ]
        candidates.sort(reverse=True)
        finished += [
            (total / length**penalty, [word for word in tokens if word != EOS])
            for total, tokens in candidates[:beam]
            if tokens[-1] == EOS or length == limit
        ]
        alive = [each for each in candidates if each[1][-1] != EOS][:beam]
        if len(finished) >= beam and max(finished)[0] >= alive[0][0] / length**penalty:
            break
    return max(finished)


@torch.no_grad()
@pytest.mark.parametrize(("beam", "penalty"), [(1, 1.0), (3, 0.0), (3, 0.6), (5, 1.0)])
def test_batched_cached_search_equals_a_plain_uncached_one(half_trained, beam, penalty):
    task, model, records = half_trained
    limits = [20, 7, 24, 20, 24, 12]
    found = model.search(model.encode(task.collate(records, lane()).sources), torch.tensor(limits), beam, penalty)
    assert {len(each.tokens) == limit for each, limit in zip(found, limits, strict=True)} == {True, False}
    for source, limit, hypothesis in zip(records.values("src"), limits, found, strict=True):
        score, tokens = plain_search(model, source, limit, beam, penalty)
        assert hypothesis == (tokens, pytest.approx(score, abs=1e-4))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_loss_and_gradients_are_the_kl_divergence_of_each_sentence_alone(smoothing):
    task, model, records = build(smoothing=smoothing)
    expected = plain = 0
    for source, target in zip(records.values("src"), records.values("tgt"), strict=True):
        log_p, true = log_probabilities(model, source, target), torch.tensor([*target, EOS])[:, None]
        wanted = torch.full_like(log_p, smoothing / (log_p.shape[1] - 2)).scatter(1, true, 1 - smoothing)
        wanted[:, PAD] = 0
        expected += torch.nn.functional.kl_div(log_p, wanted, reduction="sum")
        plain -= log_p.detach().gather(1, true).sum()
    batch = task.collate(records, lane())
    actual = task.loss(model, batch, lane())
    assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert task.count(records, batch) == sum(len(target) + 1 for target in records.values("tgt"))
    with torch.no_grad():
        assert_close(task.evaluate(model, batch, lane())["loss"], plain)


@torch.no_grad()
def scored(task, model, parts, final=False):
    totals = []
    for part in parts:
        batch = task.collate(part, lane())
        totals.append({"count": task.count(part, batch), **task.evaluate(model, batch, lane(final))})
    return task.metrics({name: sum(each[name] for each in totals) for name in totals[0]}, Source())


def test_bleu_summed_over_batches_is_sacrebleus_corpus_score():
    sacrebleu = pytest.importorskip("sacrebleu")
    task, model, records = build(steps=40)
    translations = [each["translation"] for each in task.predict(model, BLOCK)]
    metrics = scored(task, model, [records.take(np.array(rows)) for rows in ([5], [0, 3], [1, 2, 4])])
    assert 0 < metrics["bleu"] < 100
    assert metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(translations, [list(PAIRS.values())]).score)
    assert metrics == pytest.approx(scored(task, model, [records]), rel=1e-5)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_bleu_can_wait_for_the_final_evaluation():
    pytest.importorskip("sacrebleu")
    task, model, records = build(bleu="final", max_length=3)
    assert "bleu" not in scored(task, model, [records])
    metrics = scored(task, model, [records], final=True)
    assert "bleu" in metrics
    assert metrics["sentences"] == len(PAIRS)  # the length limit is for training alone


def test_without_sacrebleu_auto_warns_and_always_stops_at_the_start(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics", None)
    task, model, records = build()
    assert "bleu" not in scored(task, model, [records])
    assert "pip install sacrebleu" in caplog.text
    task, model, _ = build(bleu="always")
    with pytest.raises(UserError, match="pip install sacrebleu"):
        task.initialize(model)


@torch.no_grad()
def test_predictions_keep_their_order_whatever_the_batches(half_trained, monkeypatch):
    task, model, _ = half_trained
    rows = [{"text": text} for text in ["", *PAIRS, " ", "unseen 猫"]]
    alone = [task.predict(model, Block(Source(), "predict", [row]))[0] for row in rows]
    monkeypatch.setitem(translation.PREDICT_TOKENS, "cpu", 150)
    together = task.predict(model, Block(Source(), "predict", rows))
    assert together == [pytest.approx(each, abs=1e-5) for each in alone]
    assert [bool(each["translation"]) for each in together] == [bool(row["text"].strip()) for row in rows]


def test_training_and_search_work_under_autocast(half_trained):
    task, model, records = half_trained
    batch = task.collate(records, lane())
    with torch.autocast("cpu", torch.bfloat16):
        loss = task.loss(model, batch, lane())
        with torch.no_grad():
            assert all(each["translation"] for each in task.predict(model, BLOCK))
    assert all(each.isfinite().all() for each in torch.autograd.grad(loss, list(model.parameters())))
    assert_close(loss, task.loss(model, batch, lane()), rtol=0.02, atol=0)


def test_the_exported_tokeniser_gives_the_training_ids(half_trained, tmp_path):
    task, model, records = half_trained
    task.export(model, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert [tokenizer.encode(source).ids for source in PAIRS] == records.values("src")
    assert tokenizer.decode_batch(records.values("tgt")) == list(PAIRS.values())
