"""`attend` on a CPU against torch's own attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from rayjobs.models.layers.attention import attend


def drawn(asked, held, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(3, length, 2, 6, dtype=dtype, requires_grad=True) for length in (asked, held, held)]


@pytest.mark.parametrize("offset", [0, 60, -60, 400, -400])
@pytest.mark.parametrize("lengths", [None, [9, 4, 1], [9, 0, 3]])
@pytest.mark.parametrize(("asked", "causal"), [(9, True), (9, False), (4, True), (1, False)])
def test_outputs_and_gradients_equal_torchs_for_scores_of_any_size(offset, lengths, asked, causal):
    queries, keys, values = inputs = drawn(asked, 9)
    with torch.no_grad():
        queries[..., 0], keys[..., 0] = offset / 4, 4 * 6**0.5
    mask = None if lengths is None else torch.arange(9) < torch.tensor(lengths)[:, None]
    allowed = torch.ones(3, 1, asked, 9, dtype=torch.bool).tril(9 - asked if causal else 9)
    allowed = allowed if mask is None else allowed & mask[:, None, None]
    exact = scaled_dot_product_attention(*(each.double().transpose(1, 2) for each in inputs), allowed)
    exact, ours = exact.transpose(1, 2).flatten(2).float(), attend(queries, keys, values, mask, causal=causal)
    close = {"atol": 1e-5 * (1 + abs(offset)), "rtol": 1e-4}
    assert_close(ours, exact, **close)
    upstream = torch.randn_like(exact)
    assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, exact)), **close)


def test_dropout_zeroes_its_share_of_the_weights_and_scales_the_rest():
    torch.manual_seed(0)
    queries, keys = torch.randn(2, 20, 30, 2, 30)
    values = torch.eye(30)[None, :, None].expand(20, 30, 2, 30)  # so the outputs are the weights
    whole, dropped = (attend(queries, keys, values, None, dropout=rate) for rate in (0, 0.25))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert_close(dropped, whole * (dropped != 0) / 0.75)


def test_gradients_with_dropout_equal_finite_differences():
    def seeded(*inputs):
        torch.manual_seed(1)
        return attend(*inputs, torch.arange(9) < torch.tensor([[9], [4], [1]]), dropout=0.3)

    assert torch.autograd.gradcheck(seeded, drawn(8, 9, torch.float64), fast_mode=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("length", "causal", "padded"), [(37, False, True), (37, True, False), (128, True, False)])
def test_a_gpu_in_bfloat16_agrees_with_the_cpu(length, causal, padded):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, length, 2, 64, requires_grad=True)
    mask = torch.arange(length) < torch.tensor([[length], [5]]) if padded else None
    exact = attend(*inputs, mask, causal=causal)
    found = attend(*inputs.cuda().bfloat16(), None if mask is None else mask.cuda(), causal=causal).float().cpu()
    assert_close(found, exact, atol=0.05, rtol=0.05)
    assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (found, exact)), atol=0.3, rtol=0.05)
