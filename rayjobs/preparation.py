"""`prepare`: survey the training records, fit the task's state, encode, and publish the result in the cache."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from rayjobs import storage, workloads
from rayjobs.config.loading import flattened
from rayjobs.config.schema import Config
from rayjobs.data.blocks import Notes
from rayjobs.data.files import Files
from rayjobs.data.portions import Mapper, Portion, portions, sampled
from rayjobs.data.readers.base import Piece, Reader
from rayjobs.data.readers.text import where
from rayjobs.data.records import Records
from rayjobs.data.sources import Source, Split
from rayjobs.data.store import Shard, Store, intact, write_shards
from rayjobs.errors import UserError
from rayjobs.fingerprints import fingerprint
from rayjobs.settings import is_uri

HASHED_BYTES = 64 << 20


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([storage.FORMAT, *parts], sort_keys=True, default=repr).encode()).hexdigest()[:24]


def _identity(files: list[str]) -> list[Any]:
    """Small inputs go by their content. Reading large ones at every start would cost too much, so they go by date."""
    found = [storage.info(file) for file in files]
    if sum(each.size or 0 for each in found) <= HASHED_BYTES:
        try:
            return [hashlib.sha256(storage.read(file)).hexdigest() for file in files]
        except OSError as error:
            raise UserError(f"cannot read a data file: {error}") from None
    return [(file, each.size, each.mtime_ns) for file, each in zip(files, found, strict=True)]


def _named_files(settings: Any) -> Iterator[str]:
    """The files that settings point at, such as a word list or a tokeniser's folder."""
    for value in flattened(settings).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, dict):
                yield from _named_files(each)
            elif isinstance(each, str) and (is_uri(each) or os.path.isabs(each)) and storage.exists(each):
                yield from Files(each, "task").all()


class Preparation:
    """The prepared data of one config. Each part is made on first use, or found in the cache."""

    def __init__(self, config: Config, cache_folder: str, mapper: Mapper = map) -> None:
        self.config = config
        self.cache = cache_folder
        self.mapper = mapper
        self.task = workloads.make_task(config)
        self.reader = cache(self._reader)
        self._files_key = cache(self._files_key_of)
        self._portions = cache(self._portions_of)
        not_encoding = {"train", "valid", "test", "ratio", "batch"}
        sources = [
            (name, source.model_dump(mode="json", exclude=not_encoding)) for name, source in config.sources.items()
        ]
        settings = {"task": self.task.encoding(), "sources": dict(sources)}
        self.key = _key(
            workloads.code_digest(config.task.type),
            settings,
            list(config.sources),
            _identity(list(_named_files(settings))),
        )

    def _reader(self, name: str, split: Split) -> Reader | None:
        source = self.config.sources[name]
        if split == "valid" and source.holdout:
            return self.reader(name, "train")
        paths = self.task.paths(source, split)
        return self.task.reader(Files(paths, f"sources.{name}.{split}"), source, split) if paths else None

    def _files_key_of(self, name: str, split: Split) -> str:
        files = reader.files if (reader := self.reader(name, split)) else []
        return _key([self._relative(file) for file in files], _identity(files))

    def _portions_of(self, name: str, split: Split) -> list[Portion]:
        source, reader = self.config.sources[name], self.reader(name, split)
        if split == "valid" and source.holdout:
            return self._portions(name, "train")
        return portions(reader, source, training_files=split == "train", mapper=self.mapper) if reader else []

    def _relative(self, file: str) -> str:
        return file.removeprefix(self.config.root.rstrip("/") + "/")

    def raw_bytes(self, split: Split) -> int:
        """The size of a split's files. Asking also finds any path that matches nothing."""
        readers = [self.reader(name, split) for name in self.config.sources]
        return sum(reader.size() for reader in readers if reader)

    def fit(self, parent: dict[str, Any] | None = None) -> dict[str, Any]:
        """The task's state, fitted on the training records and merged with that of the run it starts from."""
        key = _key(self.key, [self._files_key(name, "train") for name in self.config.sources])
        path = f"{self.cache}/state-{key}.json"
        try:
            fitted = storage.read_json(path)["state"]
        except (FileNotFoundError, ValueError):
            # Through JSON, so that a fresh state and a stored one are alike.
            fitted = json.loads(json.dumps(self.task.fit(self._surveys())))
            self._mark_cache()
            storage.write_json(path, {"state": fitted})
        return fitted if parent is None else self.task.inherit(fitted, parent)

    def _surveys(self) -> dict[str, Counter[Any]]:
        counts: dict[str, Counter[Any]] = {name: Counter() for name in self.config.sources}
        if megabytes := self.task.survey_mb:
            work = [(name, sampled(self._portions(name, "train"), megabytes * 2**20)) for name in counts]
        else:
            work = [(name, [portion]) for name in counts for portion in self._portions(name, "train")]
        for (name, _), found in zip(work, self.mapper(partial(_survey, self.config), work), strict=True):
            counts[name].update(found)
        return counts

    def stores(self, split: Split, state: dict[str, Any]) -> dict[str, Store]:
        """The encoded records of each source that has this split."""
        self.task.state = state
        stores, state_key = {}, _key(state)
        for name, source in self.config.sources.items():
            if (dataset := self.task.opened_dataset(source, split)) is not None:
                if source.holdout or source.limit:
                    raise UserError(f"sources.{name}: holdout and limit act on files. Use torch's Subset on a Dataset.")
                store = Store("", len(dataset), sample=fingerprint(dataset))
            elif self.reader(name, split):
                key = _key(self.key, state_key, self._files_key(name, split), name, split, self.config.data.block_kb)
                folder = f"{self.cache}/{split}-{key}"
                store = Store.open(folder) or self._encode(source, split, state, folder)
            elif split == "train":
                raise UserError(f"sources.{name}.train is required: name its files.")
            else:
                continue
            if not store.records:
                reasons = "; ".join(map(describe_note, store.notes)) or "it is empty"
                raise UserError(f"sources.{name}.{split} has no records to use: {reasons}.")
            stores[name] = store
        return stores

    def _mark_cache(self) -> None:
        if not os.path.exists(self.cache):
            storage.keep_out_of_git(self.cache)

    def _encode(self, source: Source, split: Split, state: dict[str, Any], folder: str) -> Store:
        self._mark_cache()
        encode = partial(_encode, self.config, state, source.name, split, folder)
        shards, notes = [], Notes()
        for part in self.mapper(encode, list(enumerate(self._portions(source.name, split)))):
            shards += [Shard(**shard) for shard in part["shards"]]
            for kind, reason, count, places in part["notes"]:
                examples = [
                    (Piece(os.path.join(self.config.root, file) if not is_uri(file) else file, 0, start), line, detail)
                    for file, start, line, detail in places
                ]
                notes.merge(Notes(Counter({(kind, reason): count}), {(kind, reason): examples}))
        described = []
        for (kind, reason), count in notes.counts.items():
            places = [
                self._relative(where(piece, line)) + (f" ({detail})" if detail else "")
                for piece, line, detail in notes.examples[kind, reason]
            ]
            described.append({"kind": kind, "reason": reason, "count": count, "places": places})
        store = Store(folder, sum(shard.records for shard in shards), tuple(shards), tuple(described))
        store.publish()
        return store


def describe_note(note: dict[str, Any]) -> str:
    more = ", ..." if note["count"] > len(note["places"]) else ""
    return f"{note['count']:,} {note['kind']}, {note['reason']} ({', '.join(note['places'])}{more})"


def _survey(config: Config, work: tuple[str, list[Portion]]) -> Counter[Any]:
    name, parts = work
    task, counts = workloads.make_task(config), Counter[Any]()
    for block in chain.from_iterable(part.blocks(config.sources[name], "train", Notes()) for part in parts):
        if (found := task.survey(block)) is None:
            break
        counts.update(found)
    return counts


def _encode(
    config: Config, state: dict[str, Any], name: str, split: Split, folder: str, work: tuple[int, Portion]
) -> dict[str, Any]:
    """Encode one portion, unless an interrupted job already did."""
    index, portion = work
    receipt = f"{folder}/{index:05d}.json"
    try:
        part = storage.read_json(receipt)
        if intact(folder, (Shard(**shard) for shard in part["shards"])):
            return part
    except (FileNotFoundError, ValueError):
        pass
    task, source, notes = workloads.make_task(config, state), config.sources[name], Notes()

    def encoded() -> Iterator[tuple[Records, np.ndarray]]:
        for block in portion.blocks(source, split, notes):
            try:
                records = Records.of(task.encode(block))
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise UserError(
                    f"{where(block.piece, block.lines[0])} onwards: a field's values differ in type: {error}"
                ) from None
            if len(records):
                yield records, task.lengths(records, source)

    shards = list(write_shards(encoded(), folder, f"{index:05d}", int(config.data.block_kb * 1024)))
    root = config.root.rstrip("/") + "/"
    noted = [
        [
            *key,
            count,
            [[piece.file.removeprefix(root), piece.start, line, detail] for piece, line, detail in notes.examples[key]],
        ]
        for key, count in notes.counts.items()
    ]
    part = {"shards": [asdict(shard) for shard in shards], "notes": noted}
    storage.write_json(receipt, part)
    return part
