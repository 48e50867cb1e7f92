"""The two Ray Data jobs: preparing records, and streaming blocks to a worker."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import ray
import ray.data

from rayjobs.data.store import BlockRef
from rayjobs.errors import RunFailed, UserError, users_traceback

BLOCKS_PER_TASK = 64
READS_AT_ONCE = 8
UNRESERVED_TASKS = 2


@lru_cache(1)
def _unpacked(work: "ray.ObjectRef[Any]") -> Any:
    """Once per process, not per item: the items of a large corpus share a reader that lists all its files."""
    return ray.get(work)


def map_on_ray(
    function: Callable[[Any], Any], items: Sequence[Any], *, reserve_cpus: bool, **options: Any
) -> Iterator[Any]:
    """Results in the items' order. Without `reserve_cpus` it also runs while training workers hold every CPU."""
    work = ray.put((function, items))

    def apply(batch: pa.Table) -> pa.Table:
        (item,) = batch["item"].to_pylist()
        # Errors travel as values, so that Ray neither wraps nor logs them.
        try:
            function, items = _unpacked(work)
            # A task has one core, and `tokenizers` would start a thread for each core of the node.
            with patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
                result = function(items[item])
        except (UserError, RunFailed) as error:
            result = error
        except OSError as error:
            result = RunFailed(f"cannot read or write prepared data: {error}")
        except Exception as error:
            result = RunFailed(users_traceback(error))
        return pa.table({"result": pa.array([pickle.dumps(result, protocol=5)], pa.large_binary())})

    dataset = ray.data.from_items(list(range(len(items))), override_num_blocks=len(items))
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = context.enable_auto_log_stats = False
    if not reserve_cpus:
        options |= {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=min(UNRESERVED_TASKS, len(items)))}
    results = dataset.map_batches(apply, batch_size=1, batch_format="pyarrow", **options)
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=1):
        for result in (pickle.loads(each.as_buffer()) for each in batch["result"]):
            if isinstance(result, UserError | RunFailed):
                raise result
            yield result


def _read_all(refs: Sequence[BlockRef]) -> list[pa.Table]:
    with ThreadPoolExecutor(READS_AT_ONCE) as readers:  # a bucket takes its time over each request
        return list(readers.map(BlockRef.read, refs))


def fetch_on_ray(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
    """A worker's next blocks, read ahead on its own node."""
    groups = [refs[start : start + BLOCKS_PER_TASK] for start in range(0, len(refs), BLOCKS_PER_TASK)]
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    for tables in map_on_ray(_read_all, groups, reserve_cpus=False, label_selector=here):
        yield from tables
