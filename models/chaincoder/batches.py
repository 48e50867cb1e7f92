"""From encoded records to tensors: drawing examples and programs, and the grids of their counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayjobs.data.records import Records
from rayjobs.errors import UserError
from rayjobs.models.chaincoder.examples import align
from rayjobs.models.chaincoder.network import POOLED, Prompt
from rayjobs.models.chaincoder.settings import Settings
from rayjobs.models.chaincoder.vocabulary import BOS, SEP
from rayjobs.models.layers.layout import Layout


class Targets(NamedTuple):
    inputs: Tensor
    """[tokens]: every program without its EOS, end to end."""
    outputs: Tensor
    """[tokens]: every program without its BOS."""
    layout: Layout
    """One row per program."""
    readers: Layout
    """One row per problem, holding the tokens of all its programs."""


def snap(knob: str, value: float, amplitude: float | None) -> int:
    """A count. Under a triangle it is the nearest point of the knob's grid, and the smaller on a tie."""
    if amplitude is None:
        return max(math.ceil(value - 0.5), 1)
    top = math.ceil(amplitude)
    grid = [1, *range(4, top, 4)] if knob == "io" else list(range(1, top))
    if len(grid) < 2:
        raise UserError(
            f"curriculum.{knob}.amplitude must exceed {4 if knob == 'io' else 2}: counts lie below the amplitude, so "
            f"{amplitude:g} allows only 1. For a fixed count, write curriculum.{knob}=NUMBER."
        )
    return min(grid, key=lambda count: abs(count - value))


def parts(records: Records, name: str) -> list[list[np.ndarray]]:
    """Each record's examples or programs, as views of one array."""
    ids, ends = records.flat(name), records.flat(f"{name}_sizes").cumsum().tolist()
    every = [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    bounds = records.lengths(f"{name}_sizes").cumsum().tolist()
    return [every[start:end] for start, end in zip([0, *bounds], bounds, strict=False)]


def draw(items: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Uniformly, and with replacement only if there are too few."""
    indices = rng.integers(len(items), size=count) if count > len(items) else rng.permutation(len(items))[:count]
    return [items[index] for index in indices]


def _fine(program: np.ndarray) -> np.ndarray:
    """Without S1 and S2."""
    return np.append(BOS, program[np.flatnonzero(program == SEP)[1] + 1 :])


def targets_of(programs: Sequence[Sequence[np.ndarray]], *, coarse: bool) -> Targets:
    rows = [program if coarse else _fine(program) for each in programs for program in each]
    lengths = np.array([len(row) - 1 for row in rows])
    firsts = np.cumsum([0, *map(len, programs[:-1])])
    return Targets(
        torch.from_numpy(np.concatenate([row[:-1] for row in rows])),
        torch.from_numpy(np.concatenate([row[1:] for row in rows])),
        Layout.of(lengths),
        Layout.of(np.add.reduceat(lengths, firsts)),
    )


def prompt_of(
    records: Records, examples: Sequence[Sequence[np.ndarray]], settings: Settings, first_frame: int
) -> Prompt:
    """Every problem has the same number of `examples`."""
    description, words = None, np.zeros(len(records), np.int64)
    if settings.description.type == "words":
        description, words = torch.from_numpy(records.flat("description")), records.lengths("description")
    elif settings.description.type == "pretrained":
        description, words = torch.from_numpy(records.array("description")), words + POOLED
    grids = [
        align([example.reshape(-1, 2) for example in chosen], first_frame, settings.positions - used)
        for chosen, used in zip(examples, words.tolist(), strict=True)
    ]
    sizes = np.array([grid.shape[1] for grid in grids])
    every = np.ascontiguousarray(np.concatenate(grids, 1).reshape(len(examples[0]), -1).T)  # [positions * 2, examples]
    # Most columns of frames repeat within a batch. Comparing rows as bytes is far quicker than `axis=0`.
    _, firsts, pairs = np.unique(every.view(f"V{every[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
    owners = np.repeat(np.tile(np.arange(len(sizes)), 2), np.concatenate([words, sizes]))
    return Prompt(
        torch.from_numpy(every[firsts]),
        torch.from_numpy(pairs.reshape(-1, 2)),
        description,
        torch.from_numpy(owners.argsort(kind="stable")),
        Layout.of(words + sizes),
    )
