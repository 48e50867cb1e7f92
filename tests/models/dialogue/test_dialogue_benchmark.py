import numpy as np
import pytest
import torch

from benchmarks import dialogue
from rayjobs.data.records import Records
from rayjobs.models.dialogue.settings import Settings, Source
from rayjobs.models.dialogue.task import DialogueTask
from rayjobs.task import Lane


@pytest.mark.parametrize("turn", ["likelihood", "discriminator", "generator"])
def test_the_plain_pytorch_baseline_has_the_same_loss_and_gradient(turn, monkeypatch):
    torch.manual_seed(0)
    task = DialogueTask(Settings(embedding_width=dialogue.EMBEDDING, width=dialogue.WIDTH, dropout=0), {})
    task.state = {side: {"words": list("abcdefghijkl")} for side in ("src", "tgt")}
    model = task.build_model()
    plain = dialogue.Plain(model, dropout=0)
    sampled = [[5, 6] * 25, [], [7, 4, 9]]  # the first is cut
    lane = Lane(Source(), "train", np.random.default_rng(0))
    lane.phase, lane.turn = ("likelihood", "generator") if turn == "likelihood" else ("adversarial", turn)
    batch = task.collate(Records.of({"src": [[4], [5, 6, 7] * 6, [8, 9]], "tgt": [[9, 8] * 5, [4], [10, 11]]}), lane)
    drawn = dialogue.padded(batch._replace(replies=batch.replies.listed(sampled)), "cpu")[1]
    monkeypatch.setattr("rayjobs.models.dialogue.losses.draw", lambda *_: sampled)
    monkeypatch.setattr(plain, "sample", lambda _: drawn)

    ours, theirs = task.loss(model, batch, lane) / 3, plain.loss(turn, *dialogue.padded(batch, "cpu"))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, model.memory.embedding.weight),
        torch.autograd.grad(theirs, plain.tables["memory"].weight),
    )


def test_the_unigram_baseline():
    # Ids 0-5 with one added: the end marker (3) has 3 of 11 counts, word 4 has 4 and word 5 has 1.
    train, scored = Records.of({"tgt": [[4, 4], [4]]}), Records.of({"tgt": [[4, 5]]})
    assert dialogue.unigram_perplexity(train, scored, 6) == pytest.approx((11**3 / (4 * 1 * 3)) ** (1 / 3))
