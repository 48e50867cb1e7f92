"""Class names, the few pieces that keep their label, and the classifier's scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rayjobs.data.blocks import Block
from rayjobs.data.randomness import key_of
from rayjobs.errors import UserError
from rayjobs.models.limu.settings import LabelSettings, Settings, Source


class Labelled(NamedTuple):
    row: int
    start: int
    name: str
    ticket: int
    """A random number of the piece's own. The lowest keep their label, so blocks can be encoded apart."""


def labelled_pieces(block: Block[Source], settings: Settings) -> Iterator[Labelled]:
    """The pieces that have one label throughout. The rest are counted."""
    classes, key = block.source.classes, f"sources.{block.source.name}"
    for row, window in enumerate(block.rows):
        for start in range(0, settings.window, settings.piece):
            label = window["labels"][start * len(window["labels"]) // settings.window]
            if not label:
                block.skip(row, "piece whose label changes" if label is None else "piece without a label")
            elif classes and label not in classes and label not in classes.values():
                block.malformed(row, f"its label '{label}' has no name in {key}.classes")
            else:
                ticket = key_of(settings.labels.seed, *window["id"], start) if settings.labels.rate else 0
                yield Labelled(row, start, classes.get(label, label), ticket)


def class_names(found: set[str], sources: Iterable[Source]) -> list[str]:
    """In the order of the sources' `classes`, and then sorted, numbers by their value."""
    for first, second in pairwise(sorted(found, key=lambda name: (name.casefold(), name))):
        if first.casefold() == second.casefold():
            raise UserError(
                f"the labels '{first}' and '{second}' differ only in case. "
                "Spell them alike, or give them one name in the source's classes."
            )
    named = [name for source in sources for name in source.classes.values() if name in found]
    return list(dict.fromkeys([*named, *sorted(found, key=lambda name: (int(name) if name.isdecimal() else 0, name))]))


def last_tickets(pieces: Sequence[tuple[str, int]], labels: LabelSettings, source: str) -> dict[str, int]:
    """For each class, the highest ticket that keeps its label, from all the (class, ticket) pairs of a source."""
    tickets = defaultdict(list)
    for name, ticket in sorted(pieces):
        tickets[name].append(ticket)
    if labels.rate is None:
        return dict.fromkeys(tickets, 0)
    shares = len(tickets) if labels.balanced else 1
    wanted = math.floor(len(pieces) * Fraction(str(labels.rate)) / shares)
    if not wanted:
        raise UserError(
            f"task.labels.rate={labels.rate:g} keeps no label of the {len(pieces)} training pieces of "
            f"sources.{source}. Raise it to at least {math.ceil(shares / len(pieces) * 1e6) / 1e6:g}."
        )
    if not labels.balanced:
        return dict.fromkeys(tickets, sorted(ticket for _, ticket in pieces)[wanted - 1])
    wanted = min(wanted, *map(len, tickets.values()))
    return {name: each[wanted - 1] for name, each in tickets.items()}


def class_scores(confusion: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """From counts of [true, predicted]. Macro-F1 is over the classes that occur or are predicted."""
    right, either = np.diag(confusion), confusion.sum(0) + confusion.sum(1)
    return {
        "accuracy": float(right.sum() / confusion.sum()),
        "macro_f1": float(np.mean(2 * right[either > 0] / either[either > 0])),
        "confusion": {
            true: dict(zip(names, row, strict=True)) for true, row in zip(names, confusion.tolist(), strict=True)
        },
    }
