"""Search and sampling on a small LSTM, against enumeration."""

from collections import Counter
from itertools import product
from math import exp

import pytest
import torch
from torch import nn

from rayjobs.models.layers.decoding import beam_search, sample

WORDS, EOS, INPUTS = 4, 0, 6
FIRST = torch.ones(INPUTS, dtype=torch.long)


class Model:
    def __init__(self):
        torch.manual_seed(0)
        self.embed, self.cell, self.output = nn.Embedding(WORDS, 8), nn.LSTMCell(8, 8), nn.Linear(8, WORDS)
        self.state = torch.randn(INPUTS, 8), 3 * torch.randn(INPUTS, 8)
        nn.init.normal_(self.output.weight, std=0.6)
        nn.init.zeros_(self.output.bias)
        self.rows = []

    @torch.no_grad()
    def step(self, tokens, state):
        self.rows.append(len(tokens))
        state = self.cell(self.embed(tokens), state)
        return 4 * self.output(state[0]), state

    def log_probability(self, row, tokens, temperature=1.0):
        state, total = tuple(part[row : row + 1] for part in self.state), 0.0
        for last, token in zip([1, *tokens], tokens, strict=False):
            logits, state = self.step(torch.tensor([last]), state)
            total += float((logits / temperature).log_softmax(1)[0, token])
        return total


def every_output(limit, words=(1, 2, 3)):
    """Each output, and the tokens that are scored for it."""
    for length in range(limit + 1):
        for tokens in product(words, repeat=length):
            yield list(tokens), [*tokens, EOS][:limit]


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_beam_that_holds_everything_finds_the_best_output(penalty):
    model, limits = Model(), torch.tensor([3, 1, 3, 2, 3, 3])
    found = beam_search(model.step, model.state, FIRST, eos=EOS, max_length=limits, beam=40, length_penalty=penalty)
    for row, hypothesis in enumerate(found):
        score, tokens = max(
            (model.log_probability(row, scored) / len(scored) ** penalty, tokens)
            for tokens, scored in every_output(int(limits[row]))
        )
        assert hypothesis == (tokens, pytest.approx(score, abs=1e-5))


def test_a_beam_of_one_is_greedy_and_finished_rows_leave():
    model = Model()
    greedy = sample(model.step, model.state, FIRST, eos=EOS, max_length=9, temperature=0)
    assert len({len(tokens) for tokens in greedy}) > 1
    assert sum(model.rows) == sum(min(len(tokens) + 1, 9) for tokens in greedy)
    assert [
        each.tokens for each in beam_search(model.step, model.state, FIRST, eos=EOS, max_length=9, beam=1)
    ] == greedy


def test_samples_follow_the_tempered_distribution():
    model, draws = Model(), 4000
    outputs = sample(model.step, model.state, FIRST, eos=EOS, max_length=2, temperature=2.0, samples=draws)
    for row in (0, INPUTS - 1):
        seen = Counter(map(tuple, outputs[row * draws : (row + 1) * draws]))
        for tokens, scored in every_output(2):
            expected = exp(model.log_probability(row, scored, 2.0))
            assert seen[tuple(tokens)] / draws == pytest.approx(expected, abs=0.025)


def test_given_its_draws_a_row_samples_the_same_in_any_batch():
    model, uniform = Model(), torch.rand(9, INPUTS)
    together = sample(model.step, model.state, FIRST, eos=EOS, max_length=9, uniform=uniform)
    for row in range(INPUTS):
        state = tuple(part[[row]] for part in model.state)
        assert sample(model.step, state, FIRST[:1], eos=EOS, max_length=9, uniform=uniform[:, [row]]) == [together[row]]


def test_each_sample_may_have_its_own_temperature():
    model = Model()
    greedy = sample(model.step, model.state, FIRST, eos=EOS, max_length=9, temperature=0)
    mixed = sample(model.step, model.state, FIRST, eos=EOS, max_length=9, temperature=[0, 5], samples=2)
    assert mixed[::2] == greedy != mixed[1::2]


def test_banned_words_and_early_ends_never_appear():
    model, rules = Model(), {"eos": EOS, "max_length": 5, "min_length": 2, "banned": [1, 3]}
    outputs = sample(model.step, model.state, FIRST, samples=50, temperature=3.0, **rules)
    outputs += [each.tokens for each in beam_search(model.step, model.state, FIRST, **rules)]
    assert {word for tokens in outputs for word in tokens} == {2}
    assert {len(tokens) for tokens in outputs} == {2, 3, 4, 5}
