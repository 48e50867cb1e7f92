import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy, cross_entropy

from rayjobs.data.blocks import Block
from rayjobs.data.records import Records
from rayjobs.data.vocabulary import BOS, EOS
from rayjobs.models.dialogue import losses
from rayjobs.models.dialogue.batches import Replies
from rayjobs.models.dialogue.scores import distinct
from rayjobs.models.dialogue.settings import Settings, Source
from rayjobs.models.dialogue.task import DialogueTask
from rayjobs.task import Lane

PAIRS = [("hi there", "hello you"), ("bye", "see"), ("hi", "hello")]


def setup(pairs=PAIRS, **settings):
    """A task fitted to the pairs, its model and their records."""
    torch.manual_seed(0)
    task = DialogueTask(Settings(**{"width": 16, "embedding_width": 16, "max_length": 2} | settings), {})
    block = Block(Source(), "train", [{"src": source, "tgt": target} for source, target in pairs])
    task.state = task.fit({"chat": task.survey(block)})
    return task, task.build_model(), Records.of(task.encode(block))


def lane_of(phase, turn="generator"):
    return Lane(Source(), "train", np.random.default_rng(0), phase=phase, turn=turn)


def loss_of(task, model, records, phase, turn="generator"):
    lane = lane_of(phase, turn)
    return task.loss(model, task.collate(records, lane), lane)


def log_probability(model, memory, reply, longest, temperature=1):
    """Word by word, for one row of memory."""
    targets = [*reply, EOS][:longest]
    state, total = model.generator.reader.start(memory), 0
    for word, target in zip([BOS, *targets], targets, strict=False):
        logits, state = model.generator.step(torch.tensor([word]), state)
        total = total - cross_entropy(logits / temperature, torch.tensor([target]))
    return total


def memory_of(task, model, records):
    return model.memory.pooled(task.collate(records, lane_of("likelihood")).utterances)


class Rewards(torch.nn.Module):
    """A discriminator that takes exactly one reply for human."""

    def __init__(self, wanted):
        super().__init__()
        self.wanted = wanted

    def forward(self, memory, replies, drop):
        rows = [row[1:].tolist() for row in replies.ids.split(replies.rows.bincount().tolist())]
        return torch.tensor([9.0 if row == self.wanted else -9.0 for row in rows])


@pytest.mark.parametrize(("baseline", "rewarded"), [("critic", "b a"), ("average", "a a")])
def test_the_adversarial_update_alone_moves_the_generator_to_the_rewarded_reply(baseline, rewarded):
    """No human reply is rewarded, so likelihood could not teach it even if it were on."""
    settings = {"adversarial": {"teacher_forcing": 0, "baseline": baseline}, "decode": {"max_length": 2}}
    task, model, records = setup([("hi", "a"), ("bye", "b")] * 32, **settings)
    wanted = task.vocabularies["tgt"].encode([rewarded])[0].tolist()
    model.discriminator = Rewards(wanted)

    def chance():
        return log_probability(model, memory_of(task, model, records)[:1], wanted, 2).exp().item()

    assert chance() < 0.05
    optimizer = torch.optim.Adam(task.parameters(model)["generator"], lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        loss_of(task, model, records, "adversarial").backward()
        optimizer.step()
    assert chance() > 0.95
    assert task.predict(model.eval(), Block(Source(), "predict", [{"text": "hi"}]))[0]["reply"] == rewarded
    # The baseline has followed the reward up from a half.
    memory = memory_of(task, model, records)[:1]
    assert 0 < losses.advantages(model, memory, Replies.listed([wanted]), baseline, lane_of("adversarial"))[0] < 0.25


@pytest.mark.parametrize("temperature", [1, 0.3])
def test_the_policy_gradient_is_the_gradient_of_the_expected_reward(temperature):
    """Over every reply that can be drawn, cut ones too, and with dropout on."""
    task, model, _ = setup([("hi", "a")], dropout=0.5, temperature=temperature)
    words = [word for word in range(len(task.vocabularies["tgt"])) if word != EOS]
    replies = [list(reply) for length in range(3) for reply in product(words, repeat=length)]
    memory, reward = torch.randn(1, 32), torch.rand(len(replies))
    chances = torch.stack([log_probability(model, memory, reply, 2, temperature) for reply in replies]).exp()
    assert chances.sum().item() == pytest.approx(1, abs=1e-5)
    parameters = list(model.generator.parameters())
    expected = torch.autograd.grad(-(chances * reward).sum(), parameters)

    weights = chances.detach() * (reward - 0.3)
    loss = losses.policy_loss(model, memory.expand(len(replies), -1), Replies.listed(replies), weights, task.settings)
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected, atol=1e-6, rtol=1e-4)

    drawn = Counter(map(tuple, losses.draw(model, memory.expand(20_000, -1), task.settings)))
    assert [drawn[tuple(reply)] / 20_000 for reply in replies] == pytest.approx(chances.tolist(), abs=0.01)


def test_the_likelihood_loss_equals_a_plain_loop():
    task, model, records = setup(dropout=0)
    memory = memory_of(task, model, records)
    expected = -sum(log_probability(model, memory[at, None], row, 9) for at, row in enumerate(records.values("tgt")))
    torch.testing.assert_close(loss_of(task, model, records, "likelihood"), expected)


def test_the_discriminators_score_is_a_logit():
    human, sampled = torch.tensor([2.0, -1.0, 0.5]), torch.tensor([-3.0, -0.1, -4.0])
    loss, right = losses.judged(human, sampled)
    expected = binary_cross_entropy(torch.cat([human, sampled]).sigmoid(), torch.tensor([1.0, 1, 1, 0, 0, 0]))
    torch.testing.assert_close(loss / 3, expected)
    assert right / 3 == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    ("phase", "turn", "parts"),
    [
        ("likelihood", "generator", {"memory", "generator"}),
        ("adversarial", "discriminator", {"memory", "discriminator"}),
        ("adversarial", "generator", {"memory", "generator", "critic"}),
    ],
)
def test_what_each_turn_differentiates(phase, turn, parts):
    task, model, records = setup()
    loss_of(task, model, records, phase, turn).backward()
    assert {name.split(".")[0] for name, each in model.named_parameters() if each.grad is not None} == parts


def test_each_optimiser_lists_the_memory_and_a_shared_embedding_once():
    task, model, _ = setup(share_vocab=True, share_embeddings=True)
    assert model.generator.reader.embedding.weight is model.memory.embedding.weight
    for parameters in map(list, task.parameters(model).values()):
        assert len(set(parameters)) == len(parameters)
        assert set(model.memory.parameters()) < set(parameters)
        assert not set(model.judge.parameters()) & set(parameters)


@pytest.mark.parametrize(
    ("normalize", "turn", "count"),
    [("sentences", "generator", 3), ("tokens", "generator", 7), ("tokens", "discriminator", 3)],
)
def test_what_the_loss_is_divided_by(normalize, turn, count):
    task, _, records = setup(normalize=normalize)
    assert task.count(records, task.collate(records, lane_of("adversarial", turn))) == count


@pytest.mark.parametrize("turn", ["generator", "discriminator"])
def test_autocast_gives_nearly_the_same_loss(turn):
    task, model, records = setup(dropout=0)
    found = []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss = loss_of(task, model, records, "adversarial", turn)
        loss.backward()
        found.append(loss.item())
    assert math.isclose(*found, rel_tol=0.05)


def test_distinct_n():
    replies = [[1, 2, 1, 2], [2, 3], [4], []]
    assert distinct(replies, 1) == 4 / 7
    assert distinct(replies, 2) == 3 / 4  # no pair spans two replies
    assert distinct([[]], 2) == 0


def test_prediction_keeps_the_order_and_answers_a_blank_line_with_a_blank():
    task, model, _ = setup(truncate=2, decode={"min_length": 2, "max_length": 4})
    for parameter in model.eval().parameters():
        parameter.data *= 10
    lines = ["hi there", "", "bye", "never seen", "hi there bye"]

    def predict(lines):
        return task.predict(model, Block(Source(), "predict", [{"text": line} for line in lines]))

    results = predict(lines)
    assert results.pop(1) == {"reply": "", "score": None}
    for line, result in zip(["hi there", "bye", "never seen", "hi there"], results, strict=True):
        assert result == pytest.approx(predict([line])[0], abs=1e-4)
        assert 2 <= len(result["reply"].split()) <= 4
        assert "<" not in result["reply"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"share_embeddings": True}, "needs share_vocab"),
        ({name: {"share": 0} for name in ("likelihood", "discriminator", "adversarial")}, "every phase"),
        ({"adversarial": {"reward_weight": 0, "teacher_forcing": 0}}, "learn nothing"),
        ({"decode": {"min_length": 101}}, "must not exceed"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings(**settings)
