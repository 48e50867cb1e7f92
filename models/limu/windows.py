"""The reader: windows from arrays or recordings, and the split that is drawn from one set of files."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from rayjobs.data.files import Files
from rayjobs.data.readers.arrays import Arrays, is_array, read_array
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Row, Skipped
from rayjobs.data.readers.tables import Table
from rayjobs.data.sources import Split
from rayjobs.errors import UserError, suggest
from rayjobs.models.limu.recordings import Recording
from rayjobs.models.limu.settings import CHANNELS, Settings, Source, name_of

STANDARD_GRAVITY = 9.80665
KEPT_BYTES = 256 << 20


def drawn_shares(settings: Settings, source: Source) -> dict[str, float]:
    """The splits that come out of a source's training files, with their shares."""
    shares = {split: getattr(settings.split, split) for split in ("valid", "test") if not getattr(source, split)}
    return {split: share for split, share in shares.items() if share}


def deal(count: int, shares: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """The paper's rule: shuffle, round the shares down and give the last split the rest. Here, none is left empty."""
    order = np.arange(count)
    np.random.RandomState(seed).shuffle(order)
    exact = [Fraction(str(share)) for share in shares.values()]
    ends = [0]
    for later, share in zip(range(len(exact), 0, -1), [1 - sum(exact), *exact], strict=False):
        ends.append(min(ends[-1] + max(math.floor(count * share), 1), count - later))
    return dict(zip(["train", *shares], np.split(order, ends[1:]), strict=True))


@dataclass(frozen=True)
class Chosen(Piece):
    """A file, its place among the files, and those of its windows that are in the split. None stands for all."""

    place: int = 0
    windows: frozenset[int] | None = None


class Parsed:
    """The windows of a source's first recordings. Each split's draw, count, survey and encoding would parse anew."""

    def __init__(self) -> None:
        self.files: dict[str, list[Item]] = {}
        self.bytes = 0

    def keep(self, file: str, items: list[Item]) -> None:
        self.bytes += sum(item["signal"].nbytes for _, item in items if isinstance(item, dict))
        if self.bytes <= KEPT_BYTES:
            self.files[file] = items

    def __reduce__(self) -> tuple[Any, ...]:
        return Parsed, ()  # a worker is sent the reader, and needs few of its files


class Windows(Reader):
    """Rows with `signal` ([window, channels], in m/s2 and rad/s), `labels`, `subject`, `id` and perhaps `start`.

    `labels` has one entry for each of equal parts of the window: "" where there is none, and None where it changes.
    """

    def __init__(
        self,
        files: Files,
        settings: Settings,
        source: Source,
        split: Split,
        trained: int | None = None,
        parsed: Parsed | None = None,
    ) -> None:
        self.settings, self.source, self.split, self.parsed = settings, source, split, parsed or Parsed()
        self.trained = trained
        """How many windows a finished run trained on. Any other number would mean that the split has moved."""
        self.key = f"sources.{source.name}"
        self.arrays: Arrays | None = None
        if files.has_sides:
            self.arrays = Arrays(dict(zip(("data", "labels"), files.by_side("data", "labels"), strict=True)))
        super().__init__(self.arrays.files if self.arrays else files.all())
        drawn = split == "train" or (split != "predict" and not getattr(source, split))
        self.shares = drawn_shares(settings, source) if drawn else {}
        self._pieces: list[Piece] = []

    def _whole(self) -> list[Piece]:
        return self.arrays.pieces() if self.arrays else super().pieces()

    def size(self) -> int:
        return sum(piece.size for piece in self._whole())

    def pieces(self) -> list[Piece]:
        if not self._pieces:
            whole = enumerate(self._whole())
            pieces = [Chosen(each.file, each.size, others=each.others, place=at) for at, each in whole]
            self._pieces = [*(self._drawn(pieces) if self.shares else pieces)]
        return self._pieces

    def read(self, piece: Piece) -> Iterator[Item]:
        assert isinstance(piece, Chosen)
        items = [(line, copy(item)) for line, item in self._items(piece)]
        rows = [row for _, row in items if isinstance(row, dict)]
        if self.split == "predict" and not rows:
            self._refuse_empty(piece.file, items)
        scale = self._scale(piece.file, rows)
        for number, row in enumerate(rows):
            row.update(signal=(row["signal"] * scale).astype(np.float32), id=[piece.place, number])
        for line, item in items:
            if isinstance(item, dict):
                if piece.windows is None or item["id"][1] in piece.windows:
                    yield line, item
            elif piece.windows is None or self.split == "train":  # faults in shared files are counted once
                yield line, item

    def _drawn(self, pieces: list[Chosen]) -> list[Chosen]:
        by = self.settings.split.by
        groups: list[tuple[Any, int, int]] = []
        for piece in pieces:
            items = self._items(piece)
            rows = [(line, row) for line, row in items if isinstance(row, dict)]
            for number, (line, row) in enumerate(rows):
                if by == "subject" and not row["subject"]:
                    raise UserError(
                        f"{piece.file}:{line} has no subject to split by. "
                        f"Name its column in {self.key}.columns.subject, or set task.split.by to file or window."
                    )
                group = {"subject": row["subject"], "file": piece.place, "window": len(groups)}[by]
                groups.append((group, piece.place, number))
        if not groups:
            self._refuse_empty(piece.file, items)
        names = sorted({group for group, _, _ in groups})
        if len(names) <= len(self.shares):
            raise UserError(
                f"{self.key}.train has only {len(names)} {by}(s) to share among train, {', '.join(self.shares)}. "
                "Add more, set task.split.test=0, or change task.split.by."
            )
        dealt = deal(len(names), self.shares, self.settings.split.seed)
        ours, training = ({names[index] for index in dealt[split]} for split in (self.split, "train"))
        if self.trained not in (None, sum(group in training for group, _, _ in groups)):
            raise UserError(
                f"{self.key}.train has changed since the run, so a split drawn from it could hold training windows. "
                f"Restore the files, or name others in {self.key}.{self.split}."
            )
        windows: list[set[int]] = [set() for _ in pieces]
        for group, place, number in groups:
            if group in ours:
                windows[place].add(number)
        chosen = [replace(piece, windows=frozenset(windows[piece.place])) for piece in pieces]
        return [piece for piece in chosen if piece.windows or self.split == "train"]

    def _refuse_empty(self, file: str, items: list[Item]) -> None:
        broken = [f" Line {line}: {item.problem}." for line, item in items if isinstance(item, Malformed)]
        seconds = self.settings.window / self.settings.rate
        remedy = broken[0] if broken else f" Check {self.key}.rate, or record for longer."
        raise UserError(f"{file} has no unbroken stretch of {seconds:g} s (task.window).{remedy}")

    def _items(self, piece: Piece) -> list[Item]:
        settings, source = self.settings, self.source
        if self.arrays:
            labelled = [(line, row) for line, row in self.arrays.read(piece) if isinstance(row, dict)]
            return [(line, self._labelled(piece, row["data"], row["labels"])) for line, row in labelled]
        if piece.file in self.parsed.files:
            return self.parsed.files[piece.file]
        if not is_array(piece.file):
            recording = Recording.of_table(piece.file, self._samples(piece.file), source, settings.channels)
        elif (values := read_array(piece.file)).ndim != 2:
            return [(line, self._window(piece.file, signal)) for line, signal in enumerate(values, 1)]
        elif values.shape[1] < settings.channels or not np.isfinite(values[:, : settings.channels]).all():
            raise UserError(f"{piece.file}: a recording is [samples, {settings.channels} or more], without NaN.")
        else:
            recording = Recording(piece.file, values[:, : settings.channels], np.arange(len(values)) + 1)
        self.parsed.keep(piece.file, items := list(recording.windows(settings, source, cover=self.split == "predict")))
        return items

    def _samples(self, file: str) -> Iterator[Item]:
        source, optional = self.source, ["time", "timestamp", "label", "subject"]
        renamed = {}
        if self.split == "predict":
            # A new recording needs only its channels, and its labels must not shape its windows.
            renamed = {source.columns.get(name, name): name for name in optional if name != "label"}
            channels = {name: column for name, column in source.columns.items() if name in CHANNELS}
            source, optional = source.model_copy(update={"columns": channels}), list(dict.fromkeys(["time", *renamed]))
        table = Table([file], source, CHANNELS[: self.settings.channels], optional)
        # As one piece where the file is text, so that lines count from its start.
        for piece in table.pieces() if source.format_of(file) == "parquet" else [Piece(file, 0)]:
            for line, item in table.read(piece):
                if renamed and isinstance(item, dict):
                    item = {renamed.get(name, name): value for name, value in item.items()}
                yield line, item

    def _window(self, file: str, signal: np.ndarray) -> Row | Malformed:
        window, channels = self.settings.window, self.settings.channels
        if signal.ndim != 2 or len(signal) != window or signal.shape[1] < channels:
            raise UserError(
                f"{file}: its windows are {list(signal.shape)}, but task.window and task.channels "
                f"ask for [{window}, {channels} or more]."
            )
        if not np.isfinite(signal[:, :channels]).all():
            return Malformed("the window holds NaN or infinity")
        return {"signal": signal[:, :channels], "labels": [""], "subject": ""}

    def _labelled(self, piece: Piece, signal: np.ndarray, labels: np.ndarray) -> Row | Skipped | Malformed:
        names, row = self.source.label_columns, self._window(piece.file, signal)
        if labels.shape != (self.settings.window, len(names)):
            raise UserError(
                f"{piece.others[0]}: a window's labels are {list(labels.shape)}, not [{self.settings.window}, "
                f"{len(names)}]. {self.key}.label_columns must name each column, such as [activity, user]."
            )
        if isinstance(row, Malformed):
            return row
        for field in ("label", "subject"):
            column = self.source.columns.get(field, field)
            if column not in names:
                if field in self.source.columns:
                    raise UserError(
                        f"{self.key}.columns.{field}: '{column}' is no label column. {suggest(column, names)}"
                    )
                continue
            values = labels[:, names.index(column)]
            if field == "subject":
                if (subject := _steady(values)) is None and self.settings.split.by == "subject":
                    return Skipped("the subject changes within the window")
                row["subject"] = subject or ""
            elif self.settings.mode != "pretrain":
                row["labels"] = [_steady(part) for part in values.reshape(-1, self.settings.piece)]
        return row

    def _scale(self, file: str, rows: list[Row]) -> np.ndarray:
        """What turns each channel into m/s2 and rad/s. Gravity gives away an accelerometer in the wrong unit."""
        unit = self.source.acc_unit
        if rows:
            size = np.median([np.linalg.norm(row["signal"][:, :3].astype(float), axis=1) for row in rows])
            if (unit is None and 0.7 < size < 1.5) or (unit == "g" and size > 7):
                raise UserError(
                    f"{file}: its accelerometer typically reads {size:.2f}, which suggests "
                    f"{'m/s2' if unit else 'g'}. Set {self.key}.acc_unit to the right unit, g or m/s2."
                )
        sensors = [STANDARD_GRAVITY if unit == "g" else 1, math.pi / 180 if self.source.gyro_unit == "deg/s" else 1, 1]
        return np.repeat(sensors, 3)[: self.settings.channels]


def _steady(values: np.ndarray) -> str | None:
    """The one value as a name, or None where it changes."""
    return name_of(values[0]) if (values == values[0]).all() or np.isnan(values).all() else None
