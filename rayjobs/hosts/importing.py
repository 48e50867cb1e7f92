"""Quicker imports in a worker process of our own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Torch makes many objects that never die. Searching them for garbage takes a quarter of its import."""
    gc.disable()
    try:
        yield
        import_module("torch._dynamo")  # which the first optimiser would import anyway
    finally:
        gc.freeze()
        gc.enable()
