import math

import numpy as np
import pytest
import torch
from torch import nn

from rayjobs.data.vocabulary import BOS
from rayjobs.models.dialogue.batches import Replies, Texts
from rayjobs.models.dialogue.network import Dialogue
from rayjobs.models.dialogue.settings import Settings

WORDS = 20
ROWS = [[4, 5, 6, 7, 8] * 4, [9], [10, 11, 12] * 3, [13, 14] * 4, [15, 16, 17] * 12]  # they end in different bands


def build(**settings):
    torch.manual_seed(0)
    return Dialogue(WORDS, WORDS, Settings(**{"width": 6, "embedding_width": 8} | settings)).eval()


def texts(rows):
    return Texts.of(np.concatenate(rows), np.array([len(row) for row in rows]))


def test_the_memory_equals_torchs_bidirectional_lstm_on_packed_sequences():
    memory = build(positions=False).memory
    plain = nn.LSTM(8, 6, bidirectional=True)
    backwards = {f"{name}_reverse": value for name, value in memory.backwards.state_dict().items()}
    plain.load_state_dict(memory.forwards.state_dict() | backwards)
    packed = nn.utils.rnn.pack_sequence([memory.embedding.weight[row] for row in ROWS], enforce_sorted=False)
    expected = nn.utils.rnn.unpack_sequence(plain(packed)[0])
    torch.testing.assert_close(memory(texts(ROWS)), torch.cat(expected))
    torch.testing.assert_close(memory.pooled(texts(ROWS)), torch.stack([states.amax(0) for states in expected]))


def test_the_positions_setting_does_what_it_says():
    on, off = build().memory.embedding, build(positions=False).memory.embedding
    angles = [1 / 10_000 ** (2 * pair / 8) for pair in range(4)]
    second_place = torch.tensor([wave(angle) for angle in angles for wave in (math.sin, math.cos)])
    torch.testing.assert_close(on(texts(ROWS))[1], on.weight[5] * math.sqrt(8) + second_place)
    torch.testing.assert_close(off(texts(ROWS))[1], off.weight[5])


@pytest.mark.parametrize("positions", [True, False])
def test_stepping_the_generator_equals_teacher_forcing(positions):
    generator, memory = build(positions=positions).generator, torch.randn(1, 12)
    forced = generator.output(generator.reader(memory, Replies.listed(ROWS[:1]).inputs))
    state = generator.reader.start(memory)
    for word, expected in zip([BOS, *ROWS[0]], forced, strict=True):
        logits, state = generator.step(torch.tensor([word]), state)
        torch.testing.assert_close(logits[0], expected)


def test_the_discriminator_reads_both_sides_and_no_padding():
    discriminator, memory = build().discriminator, torch.randn(6, 12)
    replies = [*ROWS, []]
    together = discriminator(memory, Replies.listed(replies).inputs)
    alone = [discriminator(memory[row, None], Replies.listed([reply]).inputs) for row, reply in enumerate(replies)]
    torch.testing.assert_close(together, torch.cat(alone))
    assert (together != discriminator(memory.flip(0), Replies.listed(replies).inputs)).all()
    assert (together != discriminator(memory, Replies.listed(replies[::-1]).inputs)).all()


def test_initial_weights():
    weights = torch.cat([parameter.flatten() for parameter in build().parameters()])
    assert 0.099 < weights.abs().max() <= 0.1
    assert weights.std().item() == pytest.approx(0.1 / math.sqrt(3), rel=0.05)
    output = build(init="xavier").generator.output
    assert 0.4 < output.weight.abs().max() <= math.sqrt(6 / (6 + WORDS))
    assert output.bias.abs().max() <= 0.1
