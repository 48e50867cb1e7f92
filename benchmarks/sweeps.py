"""What a trial costs beyond its training, beside Ray's documented pattern of a new `TorchTrainer` per trial."""

import tempfile
import time

import rayjobs
from benchmarks.harness import Row, starter
from rayjobs.hosts.embedded import embedded_ray

TRIALS = 40


def _per_trial(workers: int) -> float:
    """One-step trials, one at a time in a warm slot. It includes that step, an evaluation and a checkpoint."""
    settings = {"train.steps": 1, "batch.lanes": workers, "resources.workers": workers}
    with starter("lm") as project:
        search = {"search.trials": TRIALS, "search.concurrency": 1}
        summary = rayjobs.tune(project / "sweep.yaml", settings | search, out=project / "sweep")
    ends = sorted(trial["ended"] for trial in summary["trials"] if trial["status"] == "finished")
    return (ends[-1] - ends[0]) / (TRIALS - 1)


def _empty_trainer(workers: int) -> float:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        scaling, run = ScalingConfig(num_workers=workers), RunConfig(storage_path=folder)
        TorchTrainer(lambda: None, scaling_config=scaling, run_config=run).fit()
        return time.perf_counter() - start


def rows() -> list[Row]:
    with embedded_ray(2):
        return [
            Row(
                f"overhead per {workers}-worker trial",
                "s",
                _per_trial(workers),
                _empty_trainer(workers),
                "an empty TorchTrainer",
            )
            for workers in (1, 2)
        ]
