"""Seeding the global generators, so that no draw depends on what was drawn before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(key: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(key)  # torch.manual_seed visits every backend, which is slow
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def seed_everything(key: int, device: torch.device) -> None:
    """Also the generators that a Dataset's transforms may draw from."""
    seed_torch(key, device)
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)


@contextmanager
def aside(key: int) -> Iterator[None]:
    """Draw from a seed on the CPU, and leave the generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        seed_everything(key, torch.device("cpu"))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
