"""Continuous recordings: from samples at any rate to windows at the model's."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from rayjobs.data.readers.base import Item, Malformed, Row, Skipped
from rayjobs.errors import UserError
from rayjobs.models.limu.settings import CHANNELS, Settings, Source, name_of

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
FASTEST_HZ = 5000
SLACK = 1e-3
"""In steps: what rounding in timestamps may not tip over an edge."""


def resample(values: np.ndarray, times: np.ndarray, rate: float) -> np.ndarray:
    """The mean of the samples centred in each whole step. From 50 Hz to 20, those are 2 and 3 samples in turn.

    `values` is [samples, channels], and `times` is in seconds. Empty steps and slower recordings are interpolated.
    """
    times = (times - times[0]) * rate
    interval = times[-1] / max(len(times) - 1, 1)
    steps = int(times[-1] + interval + SLACK)
    centres = times + interval / 2
    bins = (centres + SLACK).astype(np.int64)
    counts = np.bincount(bins, minlength=steps)[:steps]
    between = (counts == 0) | (interval > 1)
    means = np.empty((steps, values.shape[1]))
    for channel, column in enumerate(values.T):
        means[:, channel] = np.bincount(bins, column, steps)[:steps] / np.maximum(counts, 1)
        means[between, channel] = np.interp(np.flatnonzero(between) + 0.5, centres, column)
    return means


def _number(cell: Any) -> float:
    """NaN for what is no number. Readings have no thousands, so a comma is a decimal mark."""
    try:
        return float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _seconds(cell: Any, unit: str) -> float:
    if math.isfinite(number := _number(cell)):
        return number / PER_SECOND[unit]
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    try:
        moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(str(cell).strip())
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@dataclass
class Recording:
    """One file's samples."""

    file: str
    values: np.ndarray
    """[samples, channels]"""
    lines: np.ndarray
    times: np.ndarray | None = None
    """In seconds, where the file has them."""
    stretches: dict[int, tuple[str, str]] = field(default_factory=lambda: {0: ("", "")})
    """The label and subject from each sample at which they change, or which follows a broken row."""
    faults: list[Item] = field(default_factory=list)

    @classmethod
    def of_table(cls, file: str, items: Iterable[Item], source: Source, channels: int) -> "Recording":
        names = CHANNELS[:channels]
        cells = itemgetter(*names)
        values, times, lines = array("d"), array("d"), array("q")
        stretches: dict[int, tuple[str, str]] = {}
        faults: list[Item] = []
        tags, timed = None, False
        for line, item in items:
            if isinstance(item, dict):
                time = item.get("time", item.get("timestamp"))
                if time is not None and not timed:  # so the samples before this one lack their times
                    faults += [(earlier, Malformed("it has no time, though later samples do")) for earlier in lines]
                    del values[:], times[:], lines[:]
                    stretches, tags, timed = {}, None, True
                try:
                    readings = list(map(float, cells(item)))
                except (TypeError, ValueError, OverflowError):
                    readings = list(map(_number, cells(item)))
                seconds = _seconds(time, source.time_unit) if timed else 0.0
                if math.isfinite(sum(readings) + seconds):
                    if (found := (name_of(item.get("label")), name_of(item.get("subject")).casefold())) != tags:
                        tags = stretches[len(lines)] = found
                    values.extend(readings)
                    times.append(seconds)
                    lines.append(line)
                    continue
                item = Malformed(_problem(item, names, time))
            faults.append((line, item))
            if isinstance(item, Malformed):
                tags = None
        shaped = np.asarray(values).reshape(-1, channels)
        return cls(file, shaped, np.asarray(lines), np.asarray(times) if timed else None, stretches, faults)

    def windows(self, settings: Settings, source: Source, *, cover: bool) -> Iterator[Item]:
        """The windows of each unbroken stretch. To `cover` its end, the last one overlaps the one before."""
        yield from self.faults
        if not len(self.values):
            yield 1, Skipped("file without samples")
            return
        times, size = self._times(settings, source), settings.window
        intervals = np.diff(times)
        pauses = np.flatnonzero((intervals > source.max_gap) | (intervals < 0)) + 1
        tags = self.stretches[0]
        for first, end in pairwise(sorted({*self.stretches, *pauses.tolist(), len(times)})):
            label, subject = tags = self.stretches.get(first, tags)
            signal = resample(self.values[first:end], times[first:end], settings.rate)
            starts = list(range(0, len(signal) - size + 1, size))
            if cover and starts and len(signal) % size:
                starts.append(len(signal) - size)
            done = starts[-1] + size if starts else 0
            moments = times[first] + np.array([*starts, done]) / settings.rate
            samples = np.searchsorted(times[first:end], moments - SLACK / settings.rate).clip(max=end - first - 1)
            *lines, last_line = self.lines[first + samples].tolist()
            for start, line in zip(starts, lines, strict=True):
                row = {"signal": signal[start : start + size], "labels": [label], "subject": subject}
                yield line, row | {"start": round(float(times[first] - times[0] + start / settings.rate), 3)}
            if done < len(signal) or not starts:
                yield last_line, Skipped("the rest of a stretch, shorter than task.window")

    def _times(self, settings: Settings, source: Source) -> np.ndarray:
        key = f"sources.{source.name}"
        if self.times is None:
            if source.rate is None:
                raise UserError(
                    f"{self.file} has no 'time' column. Set {key}.rate to its samples per second, "
                    f"or name the column in {key}.columns.time."
                )
            return np.arange(len(self.values)) / source.rate
        if len(self.times) > 1:
            interval = float(np.median(np.diff(self.times)))
            if not 1 / FASTEST_HZ <= interval <= min(4 / settings.rate, source.max_gap):
                raise UserError(
                    f"{self.file}: by its time column, samples are {interval:g} s apart, which cannot be resampled to "
                    f"{settings.rate:g} Hz. Check {key}.time_unit ({source.time_unit}) and that time rises, "
                    f"or remove the column and set {key}.rate."
                )
        return self.times


def _problem(row: Row, names: Iterable[str], time: Any) -> str:
    for name in names:
        if not math.isfinite(_number(row[name])):
            return f"its {name} should be a number, not {row[name]!r:.40}"
    return f"its time should be a number or an ISO 8601 date and time, not {time!r:.40}"
