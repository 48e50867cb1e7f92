"""Orders that depend only on a key, so they are the same on every node and with every version of NumPy."""

import hashlib

import numpy as np


def key_of(*parts: int | str) -> int:
    """A 64-bit key from a seed and whatever names the draw."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest())


def uniform(*parts: int | str) -> float:
    """One number in [0, 1)."""
    return (key_of(*parts) >> 11) / 2**53


def draws(key: int, count: int) -> np.ndarray:
    """The first values of SplitMix64, which are all different."""
    values = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permutation(key: int, count: int) -> np.ndarray:
    return np.argsort(draws(key, count))
