"""What makes a step quicker must leave its maths alone."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from rayjobs.engine import products
from rayjobs.engine.compiling import _blocks
from tests.support import assert_same_experiment, assert_same_run, exit_code, start_training, toy_config, train

CPU = torch.device("cpu")


@pytest.mark.parametrize("length", [9, products.LONG_ATTENTION])
def test_fast_products_keep_float32_precision_and_end_with_their_block(length):
    torch.manual_seed(0)
    x = torch.randn(2, 2, length, 32, requires_grad=True)
    weight = torch.randn(32, 32) / 6

    def gradient(x, weight):
        projected = x @ x.mT @ x @ weight / length
        return torch.autograd.grad(scaled_dot_product_attention(projected, x, x).square().sum(), x)[0]

    with products.fast_products(CPU):
        found = gradient(x, weight)
    assert torch.get_float32_matmul_precision() == "highest"
    torch.testing.assert_close(found.double(), gradient(x.double(), weight.double()), rtol=1e-4, atol=1e-4)


def test_repeated_blocks_are_what_is_compiled():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.ModuleList([nn.Sequential(nn.ReLU())])) for _ in range(3))
    model = nn.ModuleDict({"blocks": blocks, "heads": nn.ModuleList([nn.Linear(2, 2)]), "none": nn.ModuleList()})
    assert list(_blocks(model)) == list(blocks)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_run_is_the_same_experiment_and_resumes_exactly(tmp_path):
    config = toy_config(tmp_path, train={"compile": True, "steps": 6, "save_every": 2})
    train(config, tmp_path / "whole")
    train(config, tmp_path / "eager", {"train.compile": False})
    assert_same_experiment(tmp_path / "whole", tmp_path / "eager")

    config["task"] |= {"signal_at": {"4": "SIGKILL"}, "markers": str(tmp_path)}
    assert exit_code(start_training(config, tmp_path / "parts")) == -9
    train(config, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
