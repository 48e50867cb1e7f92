import os
import shutil
from collections import Counter

import pytest

from rayjobs import preparation, starting, workloads
from rayjobs.config.loading import load_config
from rayjobs.data import portions
from rayjobs.data.readers import text
from rayjobs.data.store import load_whole
from rayjobs.errors import UserError
from tests.support import TOY, numbered, toy_config, write_lines
from tests.toy import Toy


def prepared(config, overrides=(), mapper=map):
    loaded = load_config(config, overrides)
    job = preparation.Preparation(loaded, loaded.cache, mapper)
    state = job.fit()
    return job.stores("train", state)["a"], job.stores("valid", state).get("a")


def firsts(store):
    return load_whole(store)[0].padded("tokens")[:, 0].tolist()


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (text, portions):
        monkeypatch.setattr(module, "PIECE_BYTES", 200)


@pytest.mark.parametrize(
    ("holdout", "limit", "held", "read"),
    [(10, None, 10, 100), (0.25, None, 25, 100), (5, 37, 5, 37), (0.001, 500, 1, 100)],
)
def test_holdout_and_limit_are_exact(tmp_path, small_pieces, holdout, limit, held, read):
    changes = {"sources.a.valid": None, "sources.a.holdout": holdout, "sources.a.limit": limit}
    train, valid = prepared(toy_config(tmp_path, {"a": 100}), changes)
    assert valid.records == held
    assert sorted(firsts(train) + firsts(valid)) == list(range(read))
    assert firsts(prepared(toy_config(tmp_path / "other", {"a": 100}, seed=5), changes)[1]) == firsts(valid)


def test_the_vocabulary_never_sees_held_out_records(tmp_path):
    lines = write_lines(tmp_path / "a.txt", [f"word{n}" for n in range(20)])
    config = load_config({"task": "lm", "sources": {"a": {"train": lines, "holdout": 5}}, "train": {"steps": 1}})
    state, _, _ = starting.prepare(preparation.Preparation(config, str(tmp_path / "cache")), map)
    assert len(state["vocabulary"]["words"]) == 4 + 15


@pytest.mark.parametrize("holdout", [None, 0.5])
def test_a_sampled_survey_is_bounded_and_spread_over_the_files(tmp_path, monkeypatch, holdout):
    for module in (text, portions):
        monkeypatch.setattr(module, "PIECE_BYTES", 1000)

    class Sampling(Toy):
        survey_mb = 2000 / 2**20

        def survey(self, block):
            return Counter(row["text"] for row in block.rows)

        def fit(self, counts):
            return {name: [int(line) for line in found.elements()] for name, found in counts.items()}

    sources = {
        name: {"train": write_lines(tmp_path / f"{name}.txt", [f"{n:05d}" for n in range(count)]), "holdout": holdout}
        for name, count in (("large", 20_000), ("small", 300))
    }
    config = load_config({"task": {"type": workloads.register(Sampling)}, "sources": sources, "train": {"steps": 1}})
    state, again = (preparation.Preparation(config, str(tmp_path / cache)).fit() for cache in "ab")
    assert state == again
    assert len(set(state["small"])) == (150 if holdout else 300)
    assert 400 <= len(set(state["large"])) == len(state["large"]) <= 400 + portions.SAMPLE_SPOTS
    assert {number // 1000 for number in state["large"]} == set(range(20))


def test_the_cache_follows_content_settings_and_code(tmp_path):
    shutil.copy(TOY, tmp_path / "mine.py")
    config = toy_config(tmp_path) | {"task": {"type": f"{tmp_path}/mine.py:Toy"}}
    first = prepared(config)[0]
    assert prepared(config, {"task.width": 99, "seed": 3, "sources.a.ratio": 2})[0].folder == first.folder
    assert prepared(config, {"task.most": 4})[0].records == 30

    with open(tmp_path / "mine.py", "a") as file:
        file.write("# edited\n")
    again = prepared(config)[0]
    assert again.folder != first.folder
    assert again.fingerprint == first.fingerprint

    before = os.stat(tmp_path / "a.txt")
    (tmp_path / "a.txt").write_text((tmp_path / "a.txt").read_text().replace("0 7", "1 7", 1))
    os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(config)[0].fingerprint != first.fingerprint


def test_an_interrupted_job_keeps_its_finished_shards(tmp_path, small_pieces):
    config = toy_config(tmp_path, {"a": 100})

    def interrupted(function, items):
        for index, item in enumerate(items):
            if index == 3 and function.func is preparation._encode:
                raise KeyboardInterrupt
            yield function(item)

    with pytest.raises(KeyboardInterrupt):
        prepared(config, mapper=interrupted)
    done = {file: file.stat().st_mtime_ns for file in tmp_path.glob("cache/train-*/*.arrow")}
    assert len(done) == 3
    assert not list(tmp_path.glob("cache/train-*/manifest.json"))
    assert firsts(prepared(config)[0]) == list(range(100))
    assert {file: file.stat().st_mtime_ns for file in done} == done

    next(iter(done)).write_bytes(b"cut off")
    load_whole.cache_clear()
    assert firsts(prepared(config)[0]) == list(range(100))


def test_skips_are_counted_and_placed_in_any_piece(tmp_path, small_pieces):
    config = toy_config(tmp_path, root=str(tmp_path))
    lines = numbered(100)
    lines[80] = ""
    write_lines(tmp_path / "a.txt", lines)
    assert prepared(config)[0].notes == (
        {"kind": "skipped", "reason": "blank line", "count": 1, "places": ["a.txt:81"]},
    )

    with open(tmp_path / "a.txt", "ab") as file:
        file.write(b"1 \xff\n")
    with pytest.raises(UserError, match=r"a\.txt:101: byte 0xff is not UTF-8.*skip_malformed"):
        prepared(config)
    assert prepared(config, {"sources.a.skip_malformed": True})[0].noted("skipped") == 2


def test_a_source_with_nothing_left_is_refused(tmp_path):
    config = toy_config(tmp_path)
    with pytest.raises(UserError, match=r"no records to use: 50 skipped, longer than task\.most"):
        prepared(config, {"task.most": 1})
    (tmp_path / "a.txt").write_text("")
    with pytest.raises(UserError, match="it is empty"):
        prepared(config)


def test_ray_data_prepares_the_same_records(tmp_path, small_pieces, ray_cluster):
    from rayjobs.hosts.datasets import map_on_ray

    def on_ray(function, items):
        return map_on_ray(function, items, reserve_cpus=False)

    here = prepared(toy_config(tmp_path / "here", {"a": 100}))[0]
    config = toy_config(tmp_path / "there", {"a": 100})
    there = prepared(config, mapper=on_ray)[0]
    assert len(there.shards) > 3
    assert there.fingerprint == here.fingerprint

    with open(tmp_path / "there/a.txt", "ab") as file:
        file.write(b"\xff\n")
    with pytest.raises(UserError, match=r"^\S+a\.txt:101: "):
        prepared(config, mapper=on_ray)
