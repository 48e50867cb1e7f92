"""Sweeps as a competent engineer writes them by hand, each to be timed as a process of its own.

    python -m benchmarks.plain_sweeps documented|reused|asha|optuna|random_search|empty CONFIG

CONFIG is one of ours, as JSON by dotted key. Nothing of rayjobs is used but the start of a private Ray. Each
evaluation appends its trial's rate and its score to `scores.txt` in the config's root.
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

CORES = 2


def _scores(values: dict[str, Any]) -> Iterator[float]:
    import torch

    from benchmarks.plain_trial import trial

    torch.set_num_threads(1)
    for score in trial(values):
        with open(f"{values['root']}/scores.txt", "a") as file:
            print(values["optimizer.lr"], score, file=file)
        yield score


def _is_over(config: dict[str, Any]) -> bool:
    """Whether the target is reached, or the time is up."""
    scores = Path(config["root"], "scores.txt").read_text().split()[1::2]
    return time.time() > config["deadline"] or any(float(each) <= config["target"] for each in scores)


@contextmanager
def _tune() -> Iterator[tuple[Any, str]]:
    from rayjobs.hosts.embedded import embedded_ray

    with tempfile.TemporaryDirectory() as scratch, embedded_ray(CORES):
        from ray import tune

        yield tune, scratch


@contextmanager
def _stock_tune() -> Iterator[tuple[Any, str]]:
    """With Ray's dashboard, without which each stock `TorchTrainer` would wait out a timeout as it ends."""
    from cluster.local import head_environment

    with tempfile.TemporaryDirectory(prefix="rj", dir="/tmp") as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= head_environment(scratch) | {"RAY_prestart_worker_first_driver": "1"}
        import ray
        from ray import tune

        ray.init(address="local", num_cpus=CORES)
        yield tune, scratch
        ray.shutdown()


def _fit(tune: Any, scratch: str, trainable: Any, config: dict[str, Any], stop: Any = None, **tuning: Any) -> None:
    kinds = {"grid": tune.grid_search, "uniform": lambda ends: tune.uniform(*ends)}
    kinds["loguniform"] = lambda ends: tune.loguniform(*ends)
    space = {key: kinds[kind](values) for key, each in config["space"].items() for kind, values in each.items()}
    own_saving = tune.CheckpointConfig(checkpoint_at_end=False)  # a trial saves its best itself
    results = tune.Tuner(
        trainable,
        param_space={key: value for key, value in config.items() if key != "space"} | space,
        tune_config=tune.TuneConfig(**tuning),
        run_config=tune.RunConfig(storage_path=scratch, verbose=0, stop=stop, checkpoint_config=own_saving),
    ).fit()
    assert not results.errors, results.errors


def documented(config: dict[str, Any]) -> None:
    """Ray's documented pattern: a new `TorchTrainer` inside each trial."""
    with _stock_tune() as (tune, scratch):

        def launch(values: dict[str, Any]) -> dict[str, bool]:
            import ray.train
            from ray.train.torch import TorchTrainer

            def loop() -> None:
                for score in _scores(values):
                    ray.train.report({"score": score})

            run = ray.train.RunConfig(name=f"trial-{values['optimizer.lr']}", storage_path=scratch)
            TorchTrainer(
                loop, scaling_config=ray.train.ScalingConfig(num_workers=values["workers"]), run_config=run
            ).fit()
            return {"finished": True}

        # A trial only starts a trainer, and must leave both cores to the workers.
        light = tune.with_resources(launch, {"node:__internal_head__": 0.01})
        _fit(tune, scratch, light, config, max_concurrent_trials=CORES // config["workers"])


def empty(config: dict[str, Any]) -> None:
    """A stock `TorchTrainer` that only notes that its function has begun."""
    with _stock_tune() as (_, scratch):
        import ray.train
        from ray.train.torch import TorchTrainer

        begun = Path(config["root"], "begun")
        TorchTrainer(lambda: begun.write_text("yes"), run_config=ray.train.RunConfig(storage_path=scratch)).fit()


def _reusable(tune: Any) -> type:
    class Reused(tune.Trainable):
        def setup(self, config: dict[str, Any]) -> None:
            self.reset_config(config)

        def reset_config(self, config: dict[str, Any]) -> bool:
            self.scores, self.left = _scores(config), config["train.steps"] // config["train.eval_every"]
            return True

        def step(self) -> dict[str, Any]:
            self.left -= 1
            return {"score": next(self.scores), "done": not self.left}

    return Reused


def reused(config: dict[str, Any]) -> None:
    with _tune() as (tune, scratch):
        _fit(tune, scratch, _reusable(tune), config, reuse_actors=True, max_concurrent_trials=CORES)


def asha(config: dict[str, Any]) -> None:
    """Random search in reused actors, under ASHA, until the target is reached."""
    with _tune() as (tune, scratch):

        class Target(tune.Stopper):
            over = False

            def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
                self.over = _is_over(config)
                return False

            def stop_all(self) -> bool:
                return self.over

        first = {key: config[key] for key in config["space"]}
        search = tune.search.BasicVariantGenerator([first], max_concurrent=CORES, random_state=config["seed"])
        scheduler = tune.schedulers.ASHAScheduler(max_t=config["train.steps"] // config["train.eval_every"])
        tuning = {"search_alg": search, "scheduler": scheduler, "num_samples": config["trials"], "reuse_actors": True}
        _fit(tune, scratch, _reusable(tune), config, Target(), metric="score", mode="min", **tuning)


def _study(config: dict[str, Any], worker: int) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        study_name=f"seed-{config['seed']}",
        storage=JournalStorage(JournalFileBackend(f"{config['root']}/journal.log")),
        load_if_exists=True,
        sampler=optuna.samplers.TPESampler(seed=CORES * config["seed"] + worker, multivariate=True, constant_liar=True),
        pruner=optuna.pruners.HyperbandPruner(max_resource=config["train.steps"] // config["train.eval_every"]),
    )


def _optimise(config: dict[str, Any], worker: int) -> None:
    from optuna import TrialPruned

    def objective(trial: Any) -> float:
        drawn = {
            key: trial.suggest_float(key, *ends, log=kind == "loguniform")
            for key, each in config["space"].items()
            for kind, ends in each.items()
        }
        for number, score in enumerate(_scores(config | drawn), 1):
            trial.report(score, number)
            if _is_over(config):
                trial.study.stop()
                break
            if trial.should_prune():
                raise TrialPruned
        return score

    _study(config, worker).optimize(objective, config["trials"] // CORES)


def optuna(config: dict[str, Any]) -> None:
    """TPE under Hyperband, in a process per core, until the target is reached. It needs no Ray."""
    _study(config, 0).enqueue_trial({key: config[key] for key in config["space"]})
    with multiprocessing.Pool(CORES) as pool:
        next(pool.imap_unordered(partial(_optimise, config), range(CORES)))


def _whole(values: dict[str, Any]) -> float:
    return min(_scores(values))


def random_search(config: dict[str, Any]) -> None:
    """Whole trials at random values. It prints their scores, best first."""
    rng = random.Random(config["seed"])

    def draw(kind: str, low: float, high: float) -> float:
        return low * (high / low) ** rng.random() if kind == "loguniform" else rng.uniform(low, high)

    drawn = [
        config | {key: draw(kind, *ends) for key, each in config["space"].items() for kind, ends in each.items()}
        for _ in range(config["trials"])
    ]
    with multiprocessing.Pool(CORES) as pool:
        print(json.dumps(sorted(pool.map(_whole, drawn, 1))))


if __name__ == "__main__":
    kinds = {each.__name__: each for each in (documented, empty, reused, asha, optuna, random_search)}
    kinds[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
