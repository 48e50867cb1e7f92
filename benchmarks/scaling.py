"""How a run scales: with workers, in bytes read per worker, and in planning time as the corpus grows."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import Row, race
from benchmarks.lm import lstm_config
from rayjobs import starting
from rayjobs.config.loading import load_config
from rayjobs.config.schema import Resources
from rayjobs.data.feed import Feed
from rayjobs.data.ordering import Order
from rayjobs.data.planner import Planner
from rayjobs.data.records import Records, ragged
from rayjobs.data.sources import Batch
from rayjobs.data.store import BlockRef, Store, write_shards
from rayjobs.hosts.embedded import embedded_ray
from rayjobs.job import Instruction

LANES = 256


def _workers(tokens: int) -> Row:
    from rayjobs.hosts.gang import Gang, packed

    with tempfile.TemporaryDirectory() as folder, embedded_ray(3):
        config = load_config(lstm_config(Path(folder)), {"batch.size": tokens, "batch.lanes": 2, "resources.cpus": 1})
        prepared = starting.prepare(starting.checked_preparation(config, f"{folder}/cache"), map)
        gangs = [Gang(Resources(workers=size, cpus=1)) for size in (1, 2)]
        jobs = [packed(starting.open_run(config, f"{folder}/{size}", prepared, resuming=False)[0]) for size in (1, 2)]
        rates: list[list[float]] = [[], []]
        steps = [0, 0]
        for _ in range(6):
            for at, (gang, job) in enumerate(zip(gangs, jobs, strict=True)):
                start = time.perf_counter()
                step = gang.line.ask(job, Instruction(10**5, seconds=2.5)).step
                rates[at].append((step - steps[at]) * tokens / (time.perf_counter() - start))
                steps[at] = step
        for gang in gangs:
            gang.close(patient=False)
    one, two = (float(np.median(each[1:])) for each in rates)
    return Row(f"two one-core workers, {tokens:,} tokens a step", "tokens/s", two, one, "one worker")


def _corpus(folder: str, shards: int) -> Store:
    """One real 8 MB shard of documents of mixed length, listed `shards` times."""
    lengths = np.random.default_rng(0).integers(64, 512, 7000)
    records = Records.of({"tokens": ragged(np.zeros(lengths.sum(), np.int32), lengths)})
    (shard,) = write_shards([(records, lengths)], folder, "part", 256 << 10)
    return Store(folder, shard.records * shards, (shard,) * shards)


def _planner(store: Store, lanes: int) -> Planner:
    batch = Batch(size=16_384 * lanes, unit="tokens", lanes=lanes)
    return Planner({"text": Order(store, batch, 0, 512 << 20)}, lambda _: {"text": 1.0}, lanes)


def _megabytes_read(store: Store, workers: int) -> float:
    """By the last worker in one pass. All reading goes through `fetch`, which here counts and serves from memory."""
    planner, read = _planner(store, LANES), 0
    tables = {index: replace(store.block(0), index=index).read() for index in range(store.blocks // len(store.shards))}

    def fetch(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
        nonlocal read
        read += sum(tables[ref.index].nbytes for ref in refs)
        return (tables[ref.index] for ref in refs)

    steps, lanes = planner.steps_for(1), range(LANES - LANES // workers, LANES)
    feed = Feed(planner, lanes, steps, fetch)
    for _ in range(steps):
        for deal in planner.next_step()[lanes.start :]:
            feed.records(deal)
    return read / 1e6


def rows() -> list[Row]:
    found = [_workers(tokens) for tokens in (1400, 5600)]
    with tempfile.TemporaryDirectory() as folder:
        store = _corpus(folder, 256)
        whole = _megabytes_read(store, 1)
        found += [
            Row(
                f"read per pass by one of {workers} workers", "MB", _megabytes_read(store, workers), whole, "one worker"
            )
            for workers in (4, 16, 64, 256)
        ]
        small, large = (_planner(_corpus(folder, shards), 8) for shards in (128, 128_000))
        seconds = race(*(lambda each=each: [each.next_step() for _ in range(1000)] for each in (large, small)))  # type: ignore[misc]
        found.append(
            Row("planning a step of a 1 TB corpus", "us", seconds[0] * 1000, seconds[1] * 1000, "a 1 GB corpus")
        )
    return found
