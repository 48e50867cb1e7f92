import pytest
import torch
from torch.nn import functional

from rayjobs.models.layers import output_loss as module
from rayjobs.models.layers.output_loss import output_loss, token_scores


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setitem(module.CHUNK_ELEMENTS, "cpu", 1)  # chunks of the fewest rows, 64
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(*shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((150, 6), (11, 6), (11,))
    ]
    return *tensors, torch.randint(1, 11, (150,), generator=generator)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("one_pass", [False, True])
def test_loss_and_gradients_equal_the_kl_divergence_on_full_logits(inputs, smoothing, scaled, one_pass, monkeypatch):
    monkeypatch.setattr(module, "_suits_one_pass", lambda _: one_pass)
    hidden, weight, bias, targets = inputs
    scale = torch.linspace(-1, 2, 150, dtype=torch.float64) if scaled else None
    wanted = torch.full((150, 11), smoothing / 9, dtype=torch.float64).scatter(1, targets[:, None], 1 - smoothing)
    wanted[:, 0] = 0
    plain = functional.kl_div(functional.linear(hidden, weight, bias).log_softmax(1), wanted, reduction="none").sum(1)
    plain = (plain * scale if scaled else plain).sum()
    ours = output_loss(hidden, weight, bias, targets, scale=scale, smoothing=smoothing)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours * 0.3, inputs[:3]), torch.autograd.grad(plain * 0.3, inputs[:3])
    )


@pytest.mark.parametrize("sharpness", [0.1, 10, 300])
def test_logits_of_any_size_in_float32_and_without_a_bias(inputs, sharpness):
    hidden, weight = ((each.detach() * sharpness**0.5).float().requires_grad_() for each in inputs[:2])
    ours = output_loss(hidden, weight, None, inputs[3])
    plain = functional.cross_entropy(hidden @ weight.T, inputs[3], reduction="sum")
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(loss, (hidden, weight)) for loss in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_autocast_gives_float32_results_near_the_exact_ones(inputs, device, smoothing):
    tensors, targets = [each.detach().float().to(device).requires_grad_() for each in inputs[:3]], inputs[3].to(device)
    with torch.autocast(device, torch.bfloat16):
        loss, (losses, _) = output_loss(*tensors, targets, smoothing=smoothing), token_scores(*tensors, targets)
    exact = output_loss(*tensors, targets, smoothing=smoothing)
    torch.testing.assert_close(loss, exact, atol=0, rtol=0.005)
    torch.testing.assert_close(*(torch.autograd.grad(each, tensors) for each in (loss, exact)), atol=0.3, rtol=0.05)
    plain = functional.cross_entropy(functional.linear(*tensors), targets, reduction="none")
    torch.testing.assert_close(losses, plain, atol=0.1, rtol=0.02)


@pytest.mark.parametrize("sharpness", [1, 1000])
def test_token_scores(inputs, sharpness):
    hidden, weight, bias, targets = inputs
    hidden = hidden * sharpness
    logits = functional.linear(hidden, weight, bias).detach()
    losses, hits = token_scores(hidden, weight, bias, targets)
    torch.testing.assert_close(losses, functional.cross_entropy(logits, targets, reduction="none").float())
    assert (hits == (logits.argmax(1) == targets)).all()
