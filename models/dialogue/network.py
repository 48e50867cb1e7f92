"""The memory, the generator and the discriminator."""

import copy
import math

import torch
from torch import Tensor, nn

from rayjobs.models.dialogue.batches import Texts
from rayjobs.models.dialogue.settings import Settings
from rayjobs.models.layers.dropout import dropout
from rayjobs.models.layers.positions import sinusoids
from rayjobs.models.layers.recurrent import LSTM

State = tuple[Tensor, Tensor, Tensor, int]
"""An LSTM's output and cell, what the memory adds to each input, and the position: see `layers.decoding`."""


class Embedding(nn.Module):
    def __init__(self, words: int, settings: Settings) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(words, settings.embedding_width), not settings.freeze_embeddings)
        self.positions, self.dropout = settings.positions, settings.dropout

    def forward(self, texts: Texts, *, drop: bool = True) -> Tensor:
        """[tokens, width]."""
        x, width = nn.functional.embedding(texts.ids, self.weight), self.weight.shape[1]
        if self.positions:
            x = sinusoids(texts.longest, width, x.device)[texts.positions].add(x, alpha=math.sqrt(width))
        return dropout(x, self.dropout, self.training and drop)

    def at(self, ids: Tensor, position: int) -> Tensor:
        """One word a row, without dropout: [rows, width]."""
        x, width = nn.functional.embedding(ids, self.weight), self.weight.shape[1]
        return sinusoids(1, width, x.device, position).add(x, alpha=math.sqrt(width)) if self.positions else x


class Memory(nn.Module):
    """A bidirectional LSTM over the utterance."""

    def __init__(self, words: int, settings: Settings) -> None:
        super().__init__()
        self.embedding = Embedding(words, settings)
        self.forwards = LSTM(settings.embedding_width, settings.width)
        self.backwards = LSTM(settings.embedding_width, settings.width)

    def forward(self, utterances: Texts) -> Tensor:
        """All states, [tokens, 2 * width]."""
        x, mirror = self.embedding(utterances), utterances.ends[utterances.rows] - utterances.positions
        backwards = utterances.through(self.backwards, x.index_select(0, mirror)).index_select(0, mirror)
        return torch.cat([utterances.through(self.forwards, x), backwards], 1)

    def pooled(self, utterances: Texts) -> Tensor:
        """Each feature's highest value over the utterance, [rows, 2 * width]."""
        states = self(utterances)
        lowest = states.new_full((len(utterances.ends), states.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, utterances.rows[:, None].expand_as(states), states, "amax")


class ReplyReader(nn.Module):
    """An LSTM over a reply. The bridge turns the pooled memory into its first state and a term added to each input."""

    def __init__(self, words: int, settings: Settings) -> None:
        super().__init__()
        self.embedding = Embedding(words, settings)
        self.bridge = nn.Linear(2 * settings.width, settings.width + settings.embedding_width)
        self.lstm = LSTM(settings.embedding_width, settings.width)

    def start(self, memory: Tensor) -> State:
        cell, context = self.bridge(memory).split([self.lstm.hidden_size, self.lstm.input_size], 1)
        return cell.tanh(), cell.contiguous(), context, 0

    def forward(self, memory: Tensor, replies: Texts, *, drop: bool = True) -> Tensor:
        """[tokens, width]."""
        output, cell, context, _ = self.start(memory)
        x = self.embedding(replies, drop=drop) + context.index_select(0, replies.rows)
        return replies.through(self.lstm, x, (output, cell))

    def step(self, ids: Tensor, state: State) -> State:
        output, cell, context, position = state
        x = self.embedding.at(ids, position) + context
        with torch.autocast(x.device.type, enabled=False):  # in float32, like the LSTM that scores what is drawn
            output, cell = torch.lstm_cell(x.float(), (output.float(), cell.float()), *self.lstm.parameters())
        return output, cell, context, position + 1


class Generator(nn.Module):
    def __init__(self, words: int, settings: Settings) -> None:
        super().__init__()
        self.reader = ReplyReader(words, settings)
        self.output = nn.Linear(settings.width, words)

    def step(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        state = self.reader.step(ids, state)
        return self.output(state[0]), state


class Discriminator(nn.Module):
    def __init__(self, words: int, settings: Settings) -> None:
        super().__init__()
        self.reader = ReplyReader(words, settings)
        self.score = nn.Linear(settings.width, 1)
        self.dropout = settings.dropout

    def forward(self, memory: Tensor, replies: Texts, *, drop: bool = True) -> Tensor:
        """The logit that each pair is human, [rows], in at least float32."""
        final = self.reader(memory, replies, drop=drop).index_select(0, replies.ends)
        return self.score(dropout(final, self.dropout, self.training and drop))[:, 0].to(self.score.weight.dtype)


class Judge(nn.Module):
    """The discriminator and its memory as they were when the adversarial phase began.

    The live discriminator learns along with the generator, so only this one's reward shows the generator's progress.
    """

    def __init__(self, memory: Memory, discriminator: Discriminator) -> None:
        super().__init__()
        self.memory, self.discriminator = copy.deepcopy(memory), copy.deepcopy(discriminator)
        self.requires_grad_(False)

    def forward(self, utterances: Texts, replies: Texts) -> Tensor:
        return self.discriminator(self.memory.pooled(utterances), replies)


class Dialogue(nn.Module):
    average_reward: Tensor

    def __init__(self, source_words: int, target_words: int, settings: Settings) -> None:
        super().__init__()
        self.memory = Memory(source_words, settings)
        self.generator = Generator(target_words, settings)
        self.discriminator = Discriminator(target_words, settings)
        self.critic = nn.Linear(2 * settings.width, 1)
        self.register_buffer("average_reward", torch.tensor(0.5))
        if settings.share_embeddings:
            self.generator.reader.embedding = self.memory.embedding
        for parameter in self.parameters():
            if settings.init == "xavier" and parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.uniform_(parameter, -0.1, 0.1)
        self.judge = Judge(self.memory, self.discriminator)

    def freeze_judge(self) -> None:
        self.judge.memory.load_state_dict(self.memory.state_dict())
        self.judge.discriminator.load_state_dict(self.discriminator.state_dict())
