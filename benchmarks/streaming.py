"""A source too large for memory, fetched through Ray Data as a worker fetches it: its rate, and what a step waits."""

import logging
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Row, engine_for, race, run_steps
from benchmarks.lm import lstm_config
from rayjobs.data.feed import Feed, Fetch
from rayjobs.data.ordering import Order
from rayjobs.data.planner import Planner
from rayjobs.data.records import Records, ragged
from rayjobs.data.sources import Batch
from rayjobs.data.store import BlockRef, Store, write_shards
from rayjobs.hosts.embedded import embedded_ray

FILES, FILE_RECORDS, BATCH, MEMORY = 16, 50_000, 64, 64 << 20
SHUFFLE_BUFFER = 16_384
"""About the records of a strand, so that both shuffle as widely."""
STEPS = 150


def _write_records(folder: str) -> Store:
    """The same records, of 8 to 128 tokens, as shards and as Parquet."""
    rng, shards = np.random.default_rng(0), []
    Path(folder, "parquet").mkdir()
    for number in range(FILES):
        lengths = rng.integers(8, 129, FILE_RECORDS)
        records = Records.of({"tokens": ragged(rng.integers(0, 32_000, lengths.sum(), np.int32), lengths)})
        pyarrow.parquet.write_table(records.table, f"{folder}/parquet/{number}.parquet")
        shards += write_shards([(records, lengths)], folder, str(number), 256 << 10)
    return Store(folder, FILES * FILE_RECORDS, tuple(shards))


def _planner(store: Store) -> Planner:
    return Planner({"text": Order(store, Batch(size=BATCH), 0, MEMORY)}, lambda _: {"text": 1.0}, 1)


def _our_pass(store: Store, steps: int, fetch: Fetch) -> None:
    planner, seen = _planner(store), 0
    with closing(Feed(planner, range(1), steps, fetch)) as feed:
        for _ in range(steps):
            if records := feed.records(*planner.next_step()):
                seen += len(torch.from_numpy(records.padded("tokens")))
    assert seen == store.records > 0 and store.bytes > MEMORY


def _stock_pass(store: Store) -> None:
    import ray.data
    from ray.data.collate_fn import NumpyBatchCollateFn

    class Pad(NumpyBatchCollateFn):
        def __call__(self, batch: dict[str, np.ndarray]) -> Tensor:
            return pad_sequence([torch.from_numpy(row) for row in batch["tokens"]], batch_first=True).long()

    dataset = ray.data.read_parquet(f"{store.folder}/parquet")
    batches = dataset.iter_torch_batches(
        batch_size=BATCH, local_shuffle_buffer_size=SHUFFLE_BUFFER, collate_fn=Pad(), device="cpu"
    )
    assert sum(map(len, batches)) == store.records


def _waiting(folder: Path, fetch: Fetch) -> list[Row]:
    """The 2x200 LSTM. Blocks of 1 KB, not 256, so that these few steps see several fetches begin and end."""
    fetches, seconds = 0, []

    def counted(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
        nonlocal fetches
        fetches += 1
        return fetch(refs)

    def timed(function: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    with engine_for(lstm_config(folder), {"data.memory_mb": 0.25, "data.block_kb": 1}) as engine:
        engine.feed.close()
        with closing(Feed(engine.planner, engine.lanes, engine.job.steps, counted)) as engine.feed:
            engine.feed.records = partial(timed, engine.feed.records)  # type: ignore[method-assign]
            timed(run_steps, engine, STEPS)
    first, *later, whole = seconds
    return [
        Row("wait for the first batch", "s", first),
        Row(f"wait for later ones, over {fetches} fetches", "% of a step", 100 * sum(later) / (whole - first)),
    ]


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, embedded_ray(2), warnings.catch_warnings():
        import ray.data

        from rayjobs.hosts.datasets import fetch_on_ray

        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        store = _write_records(folder)
        steps = _planner(store).steps_for(1)
        seconds = race(partial(_our_pass, store, steps, fetch_on_ray), partial(_stock_pass, store), rounds=3)
        ours, stock = (store.records / each for each in seconds)
        rate = Row(
            "streaming into padded batches", "records/s", ours, stock, "iter_torch_batches with a shuffle buffer"
        )
        return [rate, *_waiting(Path(folder), fetch_on_ray)]
