"""The three losses, each a sum over a batch. `memory` is the pooled memory of its utterances, [rows, 2 * width]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from rayjobs.data.vocabulary import BOS, EOS, PAD
from rayjobs.models.dialogue.batches import Replies
from rayjobs.models.dialogue.network import Dialogue
from rayjobs.models.dialogue.settings import Settings
from rayjobs.models.layers.decoding import sample
from rayjobs.models.layers.output_loss import output_loss
from rayjobs.task import Lane

AVERAGE_RATE = 0.05
"""How far each generator step moves the running average of the reward."""


@torch.no_grad()
def draw(model: Dialogue, memory: Tensor, settings: Settings, uniform: Tensor | None = None) -> list[list[int]]:
    """One reply a row, from the distribution that `policy_loss` differentiates: no word is banned."""
    first = torch.full((len(memory),), BOS, device=memory.device)
    start = model.generator.reader.start(memory)
    return sample(
        model.generator.step,
        start,
        first,
        eos=EOS,
        max_length=settings.longest,
        temperature=settings.temperature,
        uniform=uniform,
    )


def likelihood_loss(model: Dialogue, memory: Tensor, human: Replies, smoothing: float, lane: Lane[Any]) -> Tensor:
    hidden, output = model.generator.reader(memory, human.inputs), model.generator.output
    loss = output_loss(hidden, output.weight, output.bias, human.targets, smoothing=smoothing, pad=PAD)
    lane.log("token_loss", loss, len(human.targets))
    return loss


def judged(human: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor]:
    """The binary cross-entropy and the right verdicts, from the logits. Each reply counts as half a pair."""
    return (softplus(-human) + softplus(sampled)).sum() / 2, ((human > 0).sum() + (sampled <= 0).sum()) / 2


def discriminator_loss(model: Dialogue, memory: Tensor, human: Replies, sampled: Replies, lane: Lane[Any]) -> Tensor:
    loss, right = judged(model.discriminator(memory, human.inputs), model.discriminator(memory, sampled.inputs))
    lane.log("discriminator_loss", loss, len(memory))
    lane.log("discriminator_accuracy", right, len(memory))
    return loss


def policy_loss(model: Dialogue, memory: Tensor, sampled: Replies, advantage: Tensor, settings: Settings) -> Tensor:
    """`-advantage * log p(sampled)`, at the temperature and without dropout, as the replies were drawn."""
    # A reply that was cut at `longest` words never chose its end marker.
    scale = advantage[sampled.inputs.rows] * (sampled.inputs.positions < settings.longest)
    hidden, output = model.generator.reader(memory, sampled.inputs, drop=False), model.generator.output
    hidden, bias = hidden / settings.temperature, output.bias / settings.temperature
    return output_loss(hidden, output.weight, bias, sampled.targets, scale=scale)


def advantages(
    model: Dialogue, memory: Tensor, sampled: Replies, baseline: str, lane: Lane[Any]
) -> tuple[Tensor, Tensor | float]:
    """Each reply's reward less its baseline, [rows], without gradient; and the loss that trains the baseline."""
    with torch.no_grad():
        reward = model.discriminator(memory, sampled.inputs, drop=False).sigmoid()
    lane.log("reward", reward.sum(), len(reward))
    if baseline == "average":
        advantage = reward - model.average_reward
        model.average_reward += AVERAGE_RATE * advantage.mean()
        return advantage, 0.0
    # Unit length keeps the critic stable at the generator's learning rate, whatever the width.
    logit = model.critic(torch.nn.functional.normalize(memory.detach()))[:, 0].to(reward.dtype)
    return reward - logit.detach().sigmoid(), binary_cross_entropy_with_logits(logit, reward, reduction="sum")
