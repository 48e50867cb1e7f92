"""The stacks against torch's own Transformer layers, which compute on the padding and keep no cache."""

from dataclasses import replace
from math import cos, sin

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rayjobs.models.layers.blocks import Decoder, Encoder, Memory, Shape
from rayjobs.models.layers.dropout import add_dropped, dropout
from rayjobs.models.layers.layout import Layout, rounded
from rayjobs.models.layers.positions import sinusoids

SHAPE = Shape(width=16, heads=2, layers=2, feed_forward=24)
SHAPES = [SHAPE, replace(SHAPE, norm="post", eps=1e-2, activation="gelu")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(stack):
    for parameter in stack.parameters():
        nn.init.normal_(parameter, std=0.3)
    return stack


def torch_layer(block, shape):
    crosses = hasattr(block, "cross")
    kind = nn.TransformerDecoderLayer if crosses else nn.TransformerEncoderLayer
    layer = kind(16, 2, 24, 0.0, shape.activation, shape.eps, batch_first=True, norm_first=shape.norm == "pre")
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attention.project.parameters()
    layer.self_attn.out_proj = block.attention.output
    layer.linear1, layer.linear2 = block.feed_forward[0], block.feed_forward[3]
    norms = [block.attention_norm, *([block.cross_norm] if crosses else []), block.feed_forward_norm]
    for number, norm in enumerate(norms, 1):
        getattr(layer, f"norm{number}").load_state_dict(norm.state_dict())
    if crosses:
        cross = block.cross
        layer.multihead_attn.in_proj_weight.data = torch.cat([cross.query.weight, cross.project.weight]).detach()
        layer.multihead_attn.in_proj_bias.data = torch.cat([cross.query.bias, cross.project.bias]).detach()
        layer.multihead_attn.out_proj = cross.output
    return layer


@pytest.mark.parametrize("shape", SHAPES)
def test_encoder_equals_torchs_with_padding_anywhere(shape):
    encoder = scrambled(Encoder(shape))
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 0, 0]]).bool()
    x = expected = torch.randn(3, 4, 16, requires_grad=True)
    for block in encoder.blocks:
        expected = torch_layer(block, shape)(expected, src_key_padding_mask=~mask)
    expected = encoder.norm(expected)[mask]
    layout = Layout.from_mask(mask)
    actual = encoder(layout.pack(x), layout)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (actual, expected)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("owners", [[0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 1, 1]])
def test_decoder_equals_torchs_given_copies_of_the_memory(shape, owners):
    decoder = scrambled(Decoder(shape, 16))
    owners, lengths = torch.tensor(owners), torch.tensor([5, 2, 1, 4])
    layout, sources = Layout.of(lengths), Layout.of([2, 6, 3, 1][: owners.max() + 1])
    x, states = torch.randn(4, 5, 16), torch.randn(sources.rows, 6, 16)
    expected, later = x, torch.ones(5, 5).triu(1).bool()
    for block in decoder.blocks:
        layer = torch_layer(block, shape)
        expected = layer(expected, states[owners], later, memory_key_padding_mask=~sources.mask[owners])
    uneven = len(owners.bincount().unique()) > 1
    readers = Layout.of(owners.bincount(lengths).long()) if uneven else None
    actual = decoder(layout.pack(x), layout, Memory(sources.pack(states), sources, readers))
    assert_close(actual, decoder.norm(expected)[layout.mask])


def test_rounding_leaves_few_sizes_and_adds_under_a_sixteenth():
    assert len({rounded(size) for size in range(1025, 2049)}) == 16
    assert all(size <= rounded(size) < size * 17 / 16 for size in range(1, 5000))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("owners", [[0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 1, 1]])
@pytest.mark.parametrize("lengths", [[67, 2, 30, 34], [33, 32, 32, 32], [65, 65, 65, 64]], ids=str)
def test_spare_tokens_change_no_output_or_gradient(shape, owners, lengths):
    """Each row alone has no padding, and so no spares. The last lengths leave too little padding to hold them."""
    encoder, decoder = scrambled(Encoder(shape)).double(), scrambled(Decoder(shape, 16)).double()
    owners, held = torch.tensor(owners), lengths[::-1][: max(owners) + 1]
    x, sources = (torch.randn(sum(each), 16, dtype=torch.float64, requires_grad=True) for each in (lengths, held))
    assert rounded(len(x)) > len(x)

    def through(x, layout, sources, source_layout, readers=None):
        return decoder(x, layout, Memory(encoder(sources, source_layout), source_layout, readers))

    uneven = len(owners.bincount().unique()) > 1
    readers = Layout.of(owners.bincount(torch.tensor(lengths)).long()) if uneven else None
    actual = through(x, Layout.of(lengths), sources, Layout.of(held), readers)
    rows = zip(x.split(lengths), (sources.split(held)[owner] for owner in owners), strict=True)
    expected = torch.cat([through(row, Layout.of([len(row)]), own, Layout.of([len(own)])) for row, own in rows])
    assert_close(actual, expected)
    inputs = [x, sources, *encoder.parameters(), *decoder.parameters()]
    assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (actual, expected)))


@torch.no_grad()
@pytest.mark.parametrize("memory_width", [None, 12])
def test_cached_steps_equal_one_pass_while_rows_are_repeated_and_dropped(memory_width):
    decoder = scrambled(Decoder(SHAPE, memory_width))
    sources = Layout.of([2, 6, 3])
    memory = Memory(torch.randn(11, 12), sources) if memory_width else None
    x = torch.randn(3, 30, 16)
    expected = decoder(x.flatten(0, 1), Layout.full(3, 30), memory).view(3, 30, 16)
    cache, rows = decoder.start(memory), torch.arange(3)
    assert_close(decoder.step(x[:, :2], cache), expected[:, :2])
    assert_close(decoder.step(x[:, 2:5], cache), expected[:, 2:5])
    moves = {5: [2, 1, 0], 6: [0, 0, 1, 2, 2, 2], 8: [1, 3, 5]}
    for position in range(5, 30):
        if position in moves:
            rows = rows[moves[position]]
            cache.take_rows(torch.tensor(moves[position]))
        assert_close(decoder.step(x[rows, position], cache), expected[rows, position])


@pytest.mark.parametrize("shape", [*SHAPES, replace(SHAPE, checkpoint=True)])
@pytest.mark.parametrize("lengths", [[3, 1, 4], [2, 2]])
def test_asking_for_only_some_tokens_gives_their_outputs_and_gradients(shape, lengths):
    encoder, layout = scrambled(Encoder(shape)), Layout.of(lengths)
    x = torch.randn(sum(lengths), 16, requires_grad=True)
    actual, expected = encoder(x, layout, only=layout.firsts()), layout.pad(encoder(x, layout))[:, 0]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (actual, expected)))


def test_blocks_trace_whole_for_any_lengths():
    decoder = scrambled(Decoder(replace(SHAPE, checkpoint=True), 16))
    inputs = torch.randn(13, 16), Layout.of([9, 4]), Memory(torch.randn(5, 16), Layout.of([4, 1]))
    expected = decoder(*inputs)
    for block in decoder.blocks:
        block.compile(backend="eager", fullgraph=True, dynamic=True)
    assert_close(decoder(*inputs), expected)


def test_checkpointing_changes_no_gradient_with_dropout_on():
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(1)
        shape = replace(SHAPE, dropout=0.3, attention_dropout=0.2, activation_dropout=0.1, checkpoint=recompute)
        decoder, states = Decoder(shape, 16), torch.randn(5, 16, requires_grad=True)
        decoder(torch.randn(7, 16), Layout.of([3, 4]), Memory(states, Layout.of([4, 1])))[:, 0].sum().backward()
        gradients.append([states.grad, *(parameter.grad for parameter in decoder.parameters())])
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_torchs_seed(rate):
    x = torch.ones(501, 399)
    torch.manual_seed(3)
    first, second = dropout(x, rate), dropout(x, rate)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert first.max() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=0.005)
    torch.manual_seed(3)
    assert torch.equal(add_dropped(x, x, rate), x + first)
    assert dropout(x, rate, training=False) is x


def test_sinusoids_follow_the_formula():
    expected = [[(cos if i % 2 else sin)(at / 10_000 ** (i // 2 * 2 / 7)) for i in range(7)] for at in (3, 4)]
    assert_close(sinusoids(2, 7, start=3), torch.tensor(expected))
