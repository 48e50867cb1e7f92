import json
import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

import rayjobs
from rayjobs.data.vocabulary import EOS
from rayjobs.models.lm.network import LanguageModel
from rayjobs.models.lm.sampled import draw, probability, sampled_loss
from rayjobs.models.lm.sequences import make_batch, pieces
from rayjobs.models.lm.settings import Settings
from tests.support import history, train, write_lines

SENTENCES = [
    f"the {noun} {verb} {end}"
    for noun, verb in [("cat", "purrs"), ("dog", "barks"), ("cow", "moos")]
    for end in ("now", "at night", "all day long")
]
TOKENS = sum(len(line.split()) + 1 for line in SENTENCES)


def config_of(folder, steps=60, **task):
    return {
        "cache": str(folder / "cache"),
        "task": {"type": "lm", "width": 16, "layers": 1, "dropout": 0} | task,
        "sources": {
            "a": {
                "train": write_lines(folder / "train.txt", SENTENCES * 8),
                "valid": write_lines(folder / "valid.txt", SENTENCES),
            }
        },
        "batch": {"size": 120, "unit": "tokens"},
        "optimizer": {"lr": 0.03},
        "train": {"steps": steps, "eval_every": 1000, "log_every": 1},
    }


@pytest.mark.parametrize(
    "task", [{}, {"window": 7}, {"window": 1000}, {"bidirectional": True, "cell": "gru"}, {"max_length": 3}]
)
def test_every_token_is_scored_once_whatever_the_batch(tmp_path, task):
    train(config_of(tmp_path, 2, **task), tmp_path / "run")
    scores = [rayjobs.load(tmp_path / "run", {"batch.eval_size": size}).evaluate() for size in (1, 20, 5000)]
    assert [each["tokens"] for each in scores] == [TOKENS] * 3
    assert [each["perplexity"] for each in scores] == pytest.approx([scores[0]["perplexity"]] * 3, rel=1e-5)


def test_scores_equal_a_plain_softmax(tmp_path):
    train(config_of(tmp_path, 5), tmp_path / "run")
    loaded, total = rayjobs.load(tmp_path / "run"), 0.0
    network, words = loaded.model, loaded.task.state["vocabulary"]["words"]
    for line, result in zip(SENTENCES, loaded.predict(SENTENCES), strict=True):
        ids = torch.tensor([EOS, *map(words.index, line.split()), EOS])
        states = network.forwards.layers[0](network.forwards.embedding(ids[:-1]))[0]
        loss = functional.cross_entropy(
            states @ network.forwards.embedding.weight.T + network.bias, ids[1:], reduction="sum"
        ).item()
        assert result["log_probability"] == pytest.approx(-loss, rel=1e-5)
        total += loss
    assert loaded.evaluate()["perplexity"] == pytest.approx(math.exp(total / TOKENS), rel=1e-5)


def test_the_two_way_model_never_sees_the_word_that_it_predicts():
    model = LanguageModel(Settings(bidirectional=True, width=8), [1] * 20).eval()
    stream = np.array([EOS, 5, 6, 7, 8, 9, EOS, EOS])
    before = model(make_batch(stream, np.array([1]), np.array([6]), two_way=True))
    stream[3] = 15
    changed = (model(make_batch(stream, np.array([1]), np.array([6]), two_way=True)) != before).any(1)
    assert changed.tolist() == [True, True, False, True, True, True]


def test_the_length_knob_drops_nothing(tmp_path):
    starts, lengths = pieces(np.array([1, 20]), np.array([10, 3]), 4)
    assert (starts.tolist(), lengths.tolist()) == ([1, 4, 7, 20], [3, 3, 4, 3])
    config = config_of(tmp_path, 5, window=30) | {
        "curriculum": {"length": {"shape": "triangle", "amplitude": 12, "period": 4}}
    }
    train(config, tmp_path / "run")
    assert [line["curriculum/length"] for line in history(tmp_path / "run")] == [12, 6, 4, 6, 12]
    assert history(tmp_path / "run")[-1]["valid/tokens"] == TOKENS


def test_log_uniform_probabilities_match_the_draws():
    chances = probability(np.arange(10_000), 10_000)
    assert (chances.sum(), chances[0], chances[1]) == pytest.approx((1, 0.0753, 0.0440), abs=1e-4)
    rng = np.random.default_rng(0)
    samples = [draw(rng, 50, 10) for _ in range(2000)]
    assert all(len(set(ranks)) == 10 <= draws for ranks, draws in samples)
    np.testing.assert_allclose(
        np.bincount([ranks[0] for ranks, _ in samples], minlength=50) / 2000, probability(np.arange(50), 50), atol=0.02
    )


def test_the_sampled_loss_follows_its_definition():
    torch.manual_seed(0)
    hidden, weight, bias, log_chance = torch.randn(3, 4), torch.randn(9, 4), torch.randn(9), torch.randn(9)
    targets, negatives = torch.tensor([1, 5, 2]), torch.tensor([5, 0, 7])
    logits = hidden @ weight.T + bias - log_chance
    columns = torch.cat([logits.gather(1, targets[:, None]), logits[:, negatives]], 1)
    columns[1, 1] = -1e37
    candidates = torch.cat([targets, negatives])
    expected = functional.cross_entropy(columns, torch.zeros(3, dtype=torch.long), reduction="sum")
    torch.testing.assert_close(sampled_loss(hidden, weight, bias, candidates, log_chance[candidates]), expected)


def test_sampled_and_full_training_end_alike(tmp_path):
    full, sampled = (
        train(config_of(tmp_path, 120, sampled=count), tmp_path / str(count))["best"]["value"] for count in (0, 8)
    )
    assert full < 1.6
    assert sampled == pytest.approx(full, rel=0.1)


@pytest.mark.parametrize("two_way", [False, True])
def test_sentence_completion(tmp_path, two_way):
    train(config_of(tmp_path, 200, bidirectional=two_way, generate=5), tmp_path / "run")
    loaded = rayjobs.load(tmp_path / "run")
    question = {"text": "the dog _____ at night", "choices": ["moos", "barks", "purrs"]}
    write_lines(
        tmp_path / "q.jsonl",
        [json.dumps(question), "", json.dumps({"choices": ["the cow purrs now", "the cow moos now"]})],
    )
    write_lines(tmp_path / "q.csv", ["id,question,a),b),c)", "1,the dog _____ at night,moos,barks,purrs"])
    first, blank, second = loaded.predict(tmp_path / "q.jsonl")
    assert (first["answer"], first["text"], list(blank), second["choice"]) == (
        "barks",
        "the dog barks at night",
        ["skipped"],
        1,
    )
    assert loaded.predict(tmp_path / "q.csv")[0]["answer"] == "barks"
    assert loaded.predict(["the cow moos all"])[0].get("continuation") == (None if two_way else "day long")


def test_a_hugging_face_tokeniser_travels_with_the_export(tmp_path):
    words = sorted({word for line in SENTENCES for word in line.split()})
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*words, "?"])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    best = train(config_of(tmp_path, tokenizer=str(tmp_path / "tokenizer.json")), tmp_path / "run")["best"]
    assert (best["metrics"]["tokens"], best["value"] < 2) == (TOKENS, True)
    rayjobs.load(tmp_path / "run").export(tmp_path / "export")
    (tmp_path / "tokenizer.json").unlink()
    assert Tokenizer.from_file(str(tmp_path / "export/tokenizer.json")).get_vocab() == tokenizer.get_vocab()
    assert rayjobs.load(tmp_path / "export").predict(SENTENCES) == rayjobs.load(tmp_path / "run").predict(SENTENCES)


def test_fine_tuning_keeps_the_parents_vocabulary(tmp_path):
    train(config_of(tmp_path, 1), tmp_path / "parent")
    config = config_of(tmp_path, 1) | {"init_from": str(tmp_path / "parent")}
    write_lines(tmp_path / "train.txt", ["long day all new words"] * 5)
    train(config, tmp_path / "child")
    assert rayjobs.load(tmp_path / "child").task.state == rayjobs.load(tmp_path / "parent").task.state
