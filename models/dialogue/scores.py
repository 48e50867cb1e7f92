"""What an evaluation adds up, and the metrics made from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayjobs.models.dialogue.batches import Pairs, Replies
from rayjobs.models.dialogue.losses import draw, judged
from rayjobs.models.dialogue.network import Dialogue
from rayjobs.models.dialogue.settings import Settings
from rayjobs.models.layers.output_loss import token_scores
from rayjobs.task import to_device

PER_PAIR = ("discriminator_loss", "discriminator_accuracy", "reward", "frozen_reward")


def distinct(replies: Sequence[Sequence[int]], n: int) -> float:
    """The share of all n-grams in the replies that is left when repeats are taken out."""
    grams = [tuple(reply[at : at + n]) for reply in replies for at in range(len(reply) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)


def likelihood_totals(model: Dialogue, memory: Tensor, human: Replies) -> dict[str, Any]:
    output = model.generator.output
    losses, hits = token_scores(model.generator.reader(memory, human.inputs), output.weight, output.bias, human.targets)
    return {"pairs": len(memory), "tokens": len(losses), "loss": losses.double().sum(), "accuracy": hits.sum()}


def sample_totals(model: Dialogue, memory: Tensor, batch: Pairs, settings: Settings, *, frozen: bool) -> dict[str, Any]:
    """One sampled reply to each utterance, and the discriminators' view of it."""
    # Draws keyed by the record make the scores the same at any batch size, and pair one evaluation with the next.
    uniform = np.stack(
        [np.random.default_rng(number).random(settings.longest, np.float32) for number in batch.numbers], 1
    )
    replies = draw(model, memory, settings, torch.from_numpy(uniform))
    sampled = to_device(Replies.listed(replies).inputs, memory.device)
    logits = model.discriminator(memory, sampled)
    loss, right = judged(model.discriminator(memory, batch.replies.inputs), logits)
    totals = {"discriminator_loss": loss, "discriminator_accuracy": right, "reward": logits.sigmoid().sum()}
    if frozen:
        totals["frozen_reward"] = model.judge(batch.utterances, sampled).sigmoid().sum()
    return totals | {"sampled": replies}


def metrics_of(totals: dict[str, Any]) -> dict[str, Any]:
    tokens, pairs = totals["tokens"], totals["pairs"]
    loss = float(totals["loss"]) / tokens
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 100)),
        "accuracy": float(totals["accuracy"]) / tokens,
        "tokens": tokens,
        "count": pairs,
    }
    metrics |= {name: float(totals[name]) / pairs for name in PER_PAIR if name in totals}
    for kind, prefix in (("sampled", ""), ("searched", "beam_")):
        if kind in totals:
            metrics |= {f"{prefix}distinct_{n}": distinct(totals[kind], n) for n in (1, 2)}
            metrics[f"{prefix}reply_length"] = sum(map(len, totals[kind])) / pairs
    return metrics
