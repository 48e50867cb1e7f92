"""Promise 3: a pass holds every record once. And the mix is exact."""

import json
import threading
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayjobs.data import feed as feeding
from rayjobs.data.batching import cut
from rayjobs.data.curves import Linear, Stages, Triangle
from rayjobs.data.feed import Feed, fetch_here
from rayjobs.data.ordering import Order
from rayjobs.data.planner import Planner, Position
from rayjobs.data.records import Records, ragged
from rayjobs.data.sources import Batch
from rayjobs.data.store import Store, write_shards


@pytest.fixture(autouse=True, scope="module")
def short_legs():
    with patch.object(feeding, "LEG_BLOCKS", 8):
        yield


def store_of(folder, lengths, block_bytes=200):
    """Each record's tokens are all its own number."""
    lengths = np.array(lengths)
    records = Records.of({"tokens": ragged(np.repeat(np.arange(len(lengths)), lengths), lengths)})
    return Store(str(folder), len(lengths), tuple(write_shards([(records, lengths)], str(folder), "part", block_bytes)))


def planner_of(stores, ratios, batch, memory=2**30):
    orders = {name: Order(store, batch, key, memory) for key, (name, store) in enumerate(stores.items())}
    return Planner(orders, lambda _: dict(zip(stores, ratios, strict=True)), batch.lanes)


def counted(*sizes):
    return {f"s{index}": Store("", size) for index, size in enumerate(sizes)}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    sources=st.lists(
        st.tuples(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.floats(0.2, 4)), min_size=1, max_size=3
    ),
    batch=st.builds(
        Batch,
        size=st.integers(1, 30),
        unit=st.sampled_from(["examples", "tokens"]),
        lanes=st.integers(1, 6),
        sort=st.booleans(),
    ),
    memory=st.sampled_from([300, 1500, 2**30]),
    workers=st.integers(1, 3),
)
def test_every_record_comes_once_a_pass(tmp_path_factory, sources, batch, memory, workers):
    folder = tmp_path_factory.mktemp("store")
    stores = {f"s{index}": store_of(folder / str(index), lengths) for index, (lengths, _) in enumerate(sources)}
    planner = planner_of(stores, [ratio for _, ratio in sources], batch, memory)
    shares = [range(rank * batch.lanes // workers, (rank + 1) * batch.lanes // workers) for rank in range(workers)]
    feeds = [Feed(planner, lanes, 10**9, fetch_here) if lanes else None for lanes in shares]
    seen = {name: [] for name in stores}
    while min(cursor.passes for cursor in planner.position.cursors.values()) < 2:
        before = dict(planner.position.cursors)
        deals = planner.next_step()
        assert len(deals) == batch.lanes
        for feed, lanes in zip(feeds, shares, strict=True):
            for deal in deals[lanes.start : lanes.stop]:
                if records := feed.records(deal):
                    assert (records.padded("tokens")[:, 0] == records.numbers).all()
                    seen[deal.source] += records.numbers.tolist()
                    assert feed.served == {"examples": len(records), "tokens": len(records.flat("tokens"))}
                    feed.served.clear()
        for name, cursor in planner.position.cursors.items():
            if cursor.passes > before[name].passes:
                assert sorted(seen[name]) == list(range(stores[name].records))
                seen[name] = []


@pytest.mark.parametrize("memory", [600, 2**30])
def test_a_saved_position_seeks(tmp_path, memory):
    stores = {"a": store_of(tmp_path / "a", np.arange(200) % 9 + 1), "b": store_of(tmp_path / "b", [3] * 13)}
    first, second = (planner_of(stores, [1, 0.4], Batch(size=40, unit="tokens", lanes=3), memory) for _ in range(2))
    for _ in range(57):
        first.next_step()
    second.position = Position.from_json(json.loads(json.dumps(asdict(first.position))))
    feeds = [Feed(each, range(3), 1000, fetch_here) for each in (first, second)]
    for _ in range(40):
        steps = [
            [(deal.source, (got := feed.records(deal)) and got.numbers.tolist()) for deal in each.next_step()]
            for each, feed in zip((first, second), feeds, strict=True)
        ]
        assert steps[0] == steps[1]


@pytest.mark.parametrize("lanes", [1, 2, 5])
def test_three_to_one_holds_in_every_quarter(lanes):
    planner = planner_of(counted(1000, 10), [3, 1], Batch(size=4 * lanes, lanes=lanes))
    sources = [deal.source for _ in range(800 // lanes) for deal in planner.next_step()]
    for quarter in range(4):
        assert abs(sources[200 * quarter : 200 * (quarter + 1)].count("s1") - 50) <= 1
    assert abs(sources.count("s0") - 600) <= 1


def test_scheduled_ratios_stay_within_two_lanes_of_exact():
    ratios = [1.0, Linear(shape="linear", start=0, end=3, over=200), Triangle(shape="triangle", amplitude=2, period=37)]
    planner, exact = planner_of(counted(100, 100, 100), ratios, Batch(size=6, lanes=3)), Counter()
    for _ in range(400):
        now = planner.ratios()
        exact.update({name: 3 * ratio / sum(now.values()) for name, ratio in now.items()})
        planner.next_step()
        assert all(abs(planner.position.batches[name] - exact[name]) < 2 for name in exact)


def test_a_cycle_of_sources():
    ratios = [Stages(shape="stages", values=values, lengths=[4, 2], repeat=True) for values in ([1, 0], [0, 1])]
    planner = planner_of(counted(50, 50), ratios, Batch(size=4, lanes=2))
    steps = [{deal.source for deal in planner.next_step()} for _ in range(18)]
    assert steps == [{"s1"} if step in (5, 6, 11, 12, 17, 18) else {"s0"} for step in range(1, 19)]


@pytest.mark.parametrize(("ratios", "times"), [([1.0, 0.4, 0.4], 1.8), ([1.0, 2.0, 0.8], 3.8)])
def test_epochs_refer_to_the_main_source(ratios, times):
    planner = planner_of(counted(400, 30, 30), ratios, Batch(size=4))
    assert abs(planner.steps_for(2) - 200 * times) <= 3
    assert planner.position.step == 0


def test_a_long_run_is_extrapolated_exactly():
    assert planner_of(counted(10), [1], Batch(size=4)).steps_for(100_000) == 300_000


def test_token_batches_count_padding():
    lengths = np.array([2, 2, 2, 5, 5, 30, 1])
    assert cut(lengths, 10, "tokens").tolist() == [0, 3, 5, 6, 7]


@pytest.mark.parametrize("workers", [1, 4, 16])
def test_a_worker_fetches_only_its_share_of_a_streamed_source(tmp_path, workers):
    store = store_of(tmp_path, [4] * 5120, block_bytes=1150)
    planner, fetched = planner_of({"a": store}, [1], Batch(size=64, lanes=16), memory=store.bytes / 2), []

    def fetch(refs):
        fetched.extend(refs)
        return fetch_here(refs)

    lanes, steps = range(16 // workers), planner.steps_for(1)
    feed = Feed(planner, lanes, steps, fetch)
    for _ in range(steps):
        for deal in planner.next_step()[: len(lanes)]:
            feed.records(deal)
        assert sum(records.table.nbytes for records, _, _ in feed.held.strands.values()) <= store.bytes / 2
    assert 0.5 * store.blocks / workers <= len(fetched) <= 2 * store.blocks / workers


@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(8, 129, 8000),
        lambda rng: np.minimum(rng.lognormal(3, 1.5, 8000).astype(int) + 1, 1000),
        lambda rng: np.where(rng.random(40_000) < 0.004, 500, 10),
        lambda rng: np.full(500, 600),
    ],
    ids=["even", "long tail", "outliers", "over half a batch"],
)
def test_streamed_token_batches_keep_near_their_size(tmp_path, draw, sort):
    store = store_of(tmp_path, draw(np.random.default_rng(0)), block_bytes=64 << 10)
    steps = [
        planner_of({"a": store}, [1], Batch(size=1024, unit="tokens", sort=sort), memory).steps_for(1)
        for memory in (store.bytes - 1, store.bytes)
    ]
    planner = planner_of({"a": store}, [1], Batch(size=1024, unit="tokens", sort=sort), store.bytes - 1)
    with closing(Feed(planner, range(1), steps[0], fetch_here)) as feed:
        assert max(feed.records(*planner.next_step()).padded("tokens").size for _ in range(steps[0])) <= 1024 * 1.1
    assert steps[0] <= steps[1] * 1.1


@pytest.fixture
def streamed(tmp_path):
    store = store_of(tmp_path, [4] * 400)
    return planner_of({"a": store}, [1], Batch(size=4), memory=store.bytes / 20)


def test_the_next_leg_is_fetched_before_it_is_needed_and_no_more(streamed):
    legs, second = [], threading.Event()

    def fetch(refs):
        legs.append(refs)
        if len(legs) == 2:
            second.set()
        return fetch_here(refs)

    with closing(Feed(streamed, range(1), 10**9, fetch)) as feed:
        feed.records(*streamed.next_step())
        assert second.wait(30)
    assert len(legs) == 2


def test_a_failed_fetch_reaches_the_step_that_needs_it(streamed):
    arrived = []

    def fetch(refs):
        if arrived:
            raise OSError("the bucket is gone")
        arrived.extend(ref.read() for ref in refs)
        return iter(arrived)

    with closing(Feed(streamed, range(1), 10**9, fetch)) as feed, pytest.raises(OSError, match="bucket is gone"):
        for _ in range(100):
            feed.records(*streamed.next_step())
    assert feed.served["examples"] == sum(map(len, arrived))


def test_a_source_that_starts_legs_later_is_found(streamed, monkeypatch):
    monkeypatch.setattr(feeding, "LEG_STEPS", 8)
    ratios = [Stages(shape="stages", values=values, lengths=[50, 5], repeat=True) for values in ([1, 0], [0, 1])]
    stores = counted(10) | {"a": streamed.orders["a"].store}
    planner = planner_of(stores, ratios, Batch(size=4), memory=stores["a"].bytes / 20)
    with closing(Feed(planner, range(1), 220, fetch_here)) as feed:
        served = [(deal.source, feed.records(deal)) for _ in range(220) for deal in planner.next_step()]
    batches = [records for source, records in served if source == "a"]
    assert len(batches) == 20
    assert all((records.padded("tokens")[:, 0] == records.numbers).all() for records in batches)


def test_every_kind_of_column_streams(tmp_path):
    def columns(numbers):
        return {
            "number": numbers,
            "grid": numbers[:, None, None] + np.arange(6).reshape(2, 3),
            "text": [str(number) for number in numbers],
            "list": [[number] * (number % 3) for number in numbers.tolist()],
        }

    shards = write_shards([(Records.of(columns(np.arange(90))), np.ones(90))], str(tmp_path), "part", 1000)
    store = Store(str(tmp_path), 90, tuple(shards))
    planner = planner_of({"a": store}, [1], Batch(size=4), memory=store.bytes / 2)
    with closing(Feed(planner, range(1), 20, fetch_here)) as feed:
        for records in (feed.records(*planner.next_step()) for _ in range(20)):
            expected = columns(records.numbers)
            assert all(np.array_equal(records.array(name), expected[name]) for name in ("number", "grid"))
            assert records.values("text") == expected["text"]
            assert records.lengths("list").tolist() == list(map(len, expected["list"]))
            assert records.flat("list").tolist() == [each for some in expected["list"] for each in some]
