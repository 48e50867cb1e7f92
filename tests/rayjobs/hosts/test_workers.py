"""Promise 2: the number of `TorchTrainer` workers does not change the result."""

import pytest

from rayjobs import runs
from tests.support import (
    assert_same_experiment,
    assert_same_run,
    assert_same_weights,
    history,
    numbered,
    toy_config,
    trace,
    train,
    train_on,
    weights,
    write_lines,
)


def check_validation(gang, folder):
    config = toy_config(folder, task="Fixed", batch={"lanes": 3}, train={"steps": 0})
    for size in (1, 4, 64):
        found = train_on(gang, config, folder / str(size), {"batch.eval_size": size}).best["metrics"]
        assert (found["count"], found["accuracy"], found["loss"]) == (11, 7 / 11, pytest.approx(5 / 3))
    write_lines(folder / "valid.txt", numbered(2))
    assert train_on(gang, config, folder / "two").best["metrics"]["count"] == 2


@pytest.fixture(scope="class")
def gang(request, gangs):
    with gangs(*request.cls.sizes) as started:
        yield started


class TestOneAndTwoWorkers:
    sizes = (1, 2)

    def both(self, gang, config, folder):
        for size in (1, 2):
            assert train_on(gang[size], config, folder / str(size)).status == "finished"
        assert runs.read_summary(str(folder / "2"))["workers"] == 2
        assert_same_experiment(folder / "1", folder / "2")

    @pytest.mark.parametrize("lanes", [2, 3])
    def test_they_agree_with_dropout_buffers_and_a_mix(self, gang, tmp_path, lanes):
        config = toy_config(
            tmp_path, {"a": 50, "b": 13}, batch={"size": 9, "lanes": lanes}, train={"steps": 30, "ema": 0.9}
        )
        config["task"] |= {"dropout": 0.3, "batch_norm": True}
        self.both(gang, config, tmp_path)
        train(config, tmp_path / "here")
        assert_same_run(tmp_path / "1", tmp_path / "here")

    @pytest.mark.parametrize("pairs", [8, 6])
    def test_two_workers_accumulating_equal_one_batch(self, gang, tmp_path, pairs):
        config = toy_config(tmp_path, train={"steps": 1})
        write_lines(
            tmp_path / "a.txt",
            [" ".join(["5"] * 2 if line < 4 else map(str, range(line, line + 40))) for line in range(pairs)],
        )
        train(config, tmp_path / "one")
        train_on(gang[2], config, tmp_path / "two", {"batch.lanes": 4})
        assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-6)
        assert history(tmp_path / "two")[0]["loss"] == pytest.approx(history(tmp_path / "one")[0]["loss"], rel=1e-6)

    @pytest.mark.parametrize("size", [1, 2])
    def test_validation_scores_each_record_once(self, gang, tmp_path, size):
        check_validation(gang[size], tmp_path)

    def test_each_epoch_has_a_new_order_that_follows_the_seed(self, gang, tmp_path):
        config = toy_config(tmp_path, batch={"size": 10, "lanes": 2}, train={"steps": None, "epochs": 3})
        for shard in range(3):
            write_lines(tmp_path / f"shards/{shard}.txt", numbered(20, 20 * shard))
        config["sources"]["a"]["train"] = str(tmp_path / "shards")
        for name, seed in (("first", 1), ("again", 1), ("other", 2)):
            train_on(gang[2], config, tmp_path / name, {"seed": seed})
        order = [number for line in trace(tmp_path / "first") for number in line["records"]]
        epochs = [order[at : at + 60] for at in range(0, len(order), 60)]
        assert [sorted(epoch) for epoch in epochs] == [list(range(60))] * 3
        assert len(set(map(tuple, epochs))) == 3
        assert all({number // 20 for number in epoch[:20]} == {0, 1, 2} for epoch in epochs)
        assert trace(tmp_path / "first") == trace(tmp_path / "again") != trace(tmp_path / "other")

    def test_a_run_resumes_on_as_many_workers_or_fewer(self, gang, tmp_path):
        config = toy_config(tmp_path, {"a": 50, "b": 13}, batch={"lanes": 2}, train={"steps": 30, "log_every": 4})
        config["task"]["dropout"] = 0.3
        for name in ("same", "fewer"):
            assert train_on(gang[2], config, tmp_path / name, until=13).step == 13
        train_on(gang[2], config, tmp_path / "reference")
        train_on(gang[2], config, tmp_path / "same")
        train_on(gang[1], config, tmp_path / "fewer")
        assert_same_run(tmp_path / "same", tmp_path / "reference")
        assert_same_experiment(tmp_path / "fewer", tmp_path / "reference")

    def test_skipped_records_and_empty_lanes(self, gang, tmp_path):
        config = toy_config(tmp_path, {"a": 20}, batch={"size": 1, "lanes": 2}, train={"steps": 20})
        write_lines(tmp_path / "a.txt", ["1 2 3 4 5 6 7" if line % 4 == 0 else f"{line} 1" for line in range(20)])
        config["task"]["most"] = 6
        self.both(gang, config, tmp_path)
        assert runs.read_summary(str(tmp_path / "2"))["sources"]["a"]["skipped"] == 5

    def test_idle_heads_neither_hang_nor_decay(self, gang, tmp_path):
        config = toy_config(
            tmp_path,
            {"a": 50, "b": 20, "c": 20},
            batch={"lanes": 4},
            optimizer={"weight_decay": 0.1, "momentum": 0.5},
            train={"steps": 30},
        )
        for name, ratio in zip("abc", (9, 1, 0), strict=True):
            config["sources"][name]["ratio"] = ratio
        self.both(gang, config, tmp_path)
        train(config, tmp_path / "start", {"train.steps": 0})
        moved = {
            name: bool((each != weights(tmp_path / "2")[name]).any())
            for name, each in weights(tmp_path / "start").items()
        }
        assert (moved["heads.b.weight"], moved["heads.c.weight"], moved["heads.c.bias"]) == (True, False, False)

    def test_the_mix_is_reported_per_source(self, gang, tmp_path):
        config = toy_config(
            tmp_path,
            {"big": 1000, "small": 10},
            batch={"size": 10, "lanes": 2},
            optimizer={"lr": 0.1},
            train={"steps": 400, "log_every": 100},
        )
        config["sources"]["big"]["ratio"] = 3
        self.both(gang, config, tmp_path)
        sources = runs.read_summary(str(tmp_path / "2"))["sources"]
        assert [(each["batches"], each["passes"]) for each in sources.values()] == [
            (600, pytest.approx(3, abs=0.01)),
            (200, 100),
        ]
        assert [
            (line["batches/small"], "loss/small" in line, "loss/big" in line) for line in history(tmp_path / "2")
        ] == [(50 * n, True, True) for n in (1, 2, 3, 4)]
        small = [number for line in trace(tmp_path / "2") if line["source"] == "small" for number in line["records"]]
        assert len({tuple(small[at : at + 10]) for at in range(0, 1000, 10)}) == 100

    def test_a_bug_on_one_rank_is_reported_and_the_gang_lives_on(self, gang, tmp_path):
        config = toy_config(tmp_path, batch={"lanes": 2})
        report = train_on(gang[2], config, tmp_path / "bad", {"task.fail_at": 2, "task.fail_rank": 1})
        assert (report.status, report.blame) == ("failed", "run")
        assert report.error.count("File ") == 1
        assert report.error.endswith("ZeroDivisionError: the toy's own bug")
        assert train_on(gang[2], config, tmp_path / "good").status == "finished"

    def test_a_corpus_beyond_the_memory_bound_streams_while_workers_hold_every_cpu(self, gang, tmp_path):
        import ray
        from ray.util import placement_group, remove_placement_group

        config = toy_config(
            tmp_path,
            {"a": 6000},
            batch={"size": 120, "lanes": 2},
            data={"memory_mb": 0.05, "block_kb": 2},
            train={"steps": None, "epochs": 1, "log_every": 10},
        )
        train(config, tmp_path / "here")
        assert sum(file.stat().st_size for file in tmp_path.glob("cache/train-*/*.arrow")) > 5 * 0.05 * 2**20
        rest = placement_group([{"CPU": 1}])
        try:
            assert rest.wait(60)
            train_on(gang[2], config, tmp_path / "warm", {"data.memory_mb": 100, "train.steps": 1})
            assert not ray.available_resources().get("CPU")
            assert train_on(gang[2], config, tmp_path / "streamed").status == "finished"
        finally:
            remove_placement_group(rest)
        assert sorted(number for line in trace(tmp_path / "streamed") for number in line["records"]) == list(
            range(6000)
        )
        assert_same_experiment(tmp_path / "streamed", tmp_path / "here")

    def test_a_killed_worker_is_replaced(self, gang, tmp_path):
        config = toy_config(tmp_path, batch={"lanes": 2}, train={"steps": 30, "save_every": 8})
        config["task"]["dropout"] = 0.3
        train_on(gang[2], config, tmp_path / "reference")
        report = train_on(
            gang[2], config, tmp_path / "run", {"task.signal_at": {"20": "SIGKILL"}, "task.markers": str(tmp_path)}
        )
        assert (report.status, runs.read_summary(str(tmp_path / "run"))["restarts"]) == ("finished", 1)
        assert_same_run(tmp_path / "run", tmp_path / "reference")


class TestThreeWorkers:
    sizes = (3,)

    def test_validation_scores_each_record_once(self, gang, tmp_path):
        check_validation(gang[3], tmp_path)

    def test_lanes_are_shared_unevenly(self, gang, tmp_path):
        config = toy_config(tmp_path, {"a": 50, "b": 13}, batch={"lanes": 4}, train={"steps": 20})
        config["task"]["dropout"] = 0.3
        train(config, tmp_path / "here")
        train_on(gang[3], config, tmp_path / "three")
        assert_same_experiment(tmp_path / "three", tmp_path / "here")
