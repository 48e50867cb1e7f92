"""A step never waits for its device, and the benchmarks count its arithmetic rightly."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from benchmarks.flops import count_flops
from benchmarks.harness import engine_for, next_batches
from rayjobs import workloads
from rayjobs.models.layers.attention import attend
from rayjobs.models.layers.output_loss import output_loss

ON_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@contextmanager
def no_waiting(device, monkeypatch):
    """`meta` tensors hold no values, so whatever would wait for a GPU fails on them too."""
    if device == "meta":
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast(device, torch.bfloat16):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", ["meta", ON_CUDA])
@pytest.mark.parametrize("name", workloads.built_in())
def test_a_loss_and_its_gradient_read_nothing_back_from_the_device(name, device, starter, monkeypatch):
    """In each workload's first phase. `dialogue`'s later ones sample replies, whose lengths the host needs."""
    with engine_for(starter(name) / "train.yaml") as engine:
        model, task, phase = engine.task.build_model().to(device), engine.task, engine.phase
        batches = {lane.source.name: (batch, lane) for batch, lane in next_batches(engine, 6)}
    for batch, lane in tree_map_only(torch.Tensor, lambda each: each.to(device), batches).values():
        lane.phase, lane.turn = phase.name, phase.turns[0]
        model.zero_grad()
        with no_waiting(device, monkeypatch):
            task.loss(model, batch, lane).backward()
        assert {each.grad.device.type for each in model.parameters() if each.grad is not None} == {device}


@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
def test_flops_are_three_times_the_forward_products(device):
    def drawn(*shape):
        return torch.randn(*shape, device=device, requires_grad=True)

    lstm, x = nn.LSTM(6, 8, 2).to(device), drawn(5, 3, 6)
    assert count_flops(lambda: lstm(x)[0].sum().backward()) == 6 * 15 * (32 * (6 + 8) + 32 * (8 + 8))
    hidden, weight, targets = drawn(40, 6), drawn(50, 6), torch.arange(40, device=device)
    assert count_flops(lambda: output_loss(hidden, weight, None, targets).backward()) == 6 * 40 * 6 * 50
    for length in (16, 400):
        parts = drawn(3, 1, length, 2, 8)
        flops = count_flops(lambda parts=parts: attend(*parts, None).sum().backward())
        assert flops == 6 * 2 * length**2 * 16
