"""The settings of the dialogue workload."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayjobs import settings
from rayjobs.data.pairs import PairLimits
from rayjobs.data.readers.pairs import PairSource
from rayjobs.data.vocabulary import VocabSettings


class Source(PairSource):
    """Utterances under `src` and their replies under `tgt`."""


class Likelihood(settings.Settings):
    """The first phase: the generator and the memory learn the human replies."""

    share: NonNegativeFloat = 6
    """The phase's weight in the split of the run's steps. 0 skips it."""


class Discrimination(settings.Settings):
    """The second phase: the discriminator and the memory learn to tell human replies from sampled ones."""

    share: NonNegativeFloat = 2
    """The phase's weight in the split of the run's steps. 0 skips it."""
    lr_scale: PositiveFloat = 1
    """Multiplies the learning rate in this phase."""
    from_generator: bool = True
    """Start the discriminator's embedding, bridge and LSTM as copies of the trained generator's."""
    teacher_forcing: NonNegativeFloat = 1
    """The weight of a likelihood term that keeps the memory readable to the generator, which is idle in this phase."""


class Adversarial(settings.Settings):
    """The last phase: the discriminator and the generator take turns."""

    share: NonNegativeFloat = 2
    """The phase's weight in the split of the run's steps. 0 skips it."""
    lr_scale: PositiveFloat = 0.1
    """Multiplies the learning rate in this phase."""
    discriminator_steps: NonNegativeInt = 5
    """The discriminator's steps before each of the generator's."""
    reward_weight: NonNegativeFloat = 1
    """The weight of the policy gradient in the generator's loss."""
    teacher_forcing: NonNegativeFloat = 1
    """The weight of the human reply's likelihood in the generator's loss."""
    baseline: Literal["critic", "average"] = "critic"
    """What is taken from the reward: a prediction of it from the memory, or its running average."""

    @model_validator(mode="after")
    def _some_loss(self) -> Self:
        if not self.reward_weight and not self.teacher_forcing:
            raise ValueError("reward_weight and teacher_forcing are both 0, so the generator would learn nothing")
        return self


class Decode(settings.Settings):
    """How `predict` and `eval` write replies. Training samples them instead."""

    beam: PositiveInt = 5
    """The hypotheses kept. 1 is greedy."""
    min_length: NonNegativeInt = 0
    """The fewest words in a reply."""
    max_length: PositiveInt = 100
    """The most words in a reply."""
    length_penalty: NonNegativeFloat = 0
    """A hypothesis's log-probability is divided by its length to this power."""
    allow_unknown: bool = False
    """Let a reply hold `<unk>`."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_length > self.max_length:
            raise ValueError("min_length must not exceed max_length")
        return self


class Settings(PairLimits):
    max_length: PositiveInt = 50
    """The most words on either side of a pair, in every split. A longer pair is skipped and counted."""
    vocab: VocabSettings = Field(default_factory=VocabSettings)
    """Each side's vocabulary."""
    share_vocab: bool = False
    """Fit one vocabulary to both sides."""

    embedding_width: PositiveInt = 500
    """The width of the three embedding tables."""
    width: PositiveInt = 500
    """The width of each LSTM. The memory has one per direction."""
    dropout: float = Field(default=0.3, ge=0, lt=1)
    """On the embeddings, and on the discriminator's final state."""
    positions: bool = True
    """Scale the embeddings by the root of their width and add sinusoidal positions."""
    share_embeddings: bool = False
    """One table for the memory and the generator. It needs `share_vocab`."""
    freeze_embeddings: bool = False
    """Leave the embedding tables as they start, for use with `init_from`."""
    init: Literal["uniform", "xavier"] = "uniform"
    """Every parameter from U(-0.1, 0.1), or the matrices by Xavier's rule instead."""

    normalize: Literal["sentences", "tokens"] = "sentences"
    """What the generator's loss is divided by."""
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    """The share of each target spread over the other words, in training only."""
    temperature: PositiveFloat = 1
    """Divides the logits wherever a reply is sampled and judged. Perplexity and beam search ignore it."""
    likelihood: Likelihood = Field(default_factory=Likelihood)
    """The first phase."""
    discriminator: Discrimination = Field(default_factory=Discrimination)
    """The second phase."""
    adversarial: Adversarial = Field(default_factory=Adversarial)
    """The last phase."""
    decode: Decode = Field(default_factory=Decode)
    """Beam search."""

    @property
    def longest(self) -> int:
        """The most words in a sampled reply. Beyond the human ones' limit, length alone would give it away."""
        return min(self.max_length, self.truncate or self.max_length)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.share_embeddings and not self.share_vocab:
            raise ValueError("share_embeddings needs share_vocab: true")
        if not (self.likelihood.share or self.discriminator.share or self.adversarial.share):
            raise ValueError("every phase has a share of 0. Give likelihood, discriminator or adversarial one above 0")
        return self
