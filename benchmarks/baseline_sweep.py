"""Twelve short LSTM trials written by hand on Ray Tune, for `whole_sweep` to time as a process of its own.

    python -m benchmarks.baseline_sweep documented|reused FOLDER WORKERS

It imports nothing of rayjobs but the start of a private Ray, so that all contenders pay the same for that.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import ray.train
from ray import tune

from rayjobs.hosts.embedded import embedded_ray

RATES = [1e-4 * 1.5**power for power in range(12)]
STEPS = 30


def plain_loop(settings: dict[str, Any]) -> float:
    """Train on this worker's share of 20 windows a step, then validate and save, as a trial of ours does."""
    import torch
    from torch import nn

    from benchmarks.plain_lstm import PlainModel, read_windows

    rank, size = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )
    words, train, valid = read_windows(settings["folder"])
    model: nn.Module = PlainModel(words)
    wrapped = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"])
    for rows in torch.randperm(len(train))[: 20 * STEPS].view(STEPS, 20):
        batch = train[rows[rank::size]].T
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(batch[:-1]).flatten(0, 1), batch[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    with torch.no_grad():
        batch = valid[rank::size].T
        loss = nn.functional.cross_entropy(model.eval()(batch[:-1]).flatten(0, 1), batch[1:].flatten()).item()
    if rank == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
            f"{settings['scratch']}/{settings['lr']}.pt",
        )
    return loss


def documented(settings: dict[str, Any]) -> dict[str, float]:
    from ray.train.torch import TorchTrainer

    def loop() -> None:
        ray.train.report({"loss": plain_loop(settings)})

    run = ray.train.RunConfig(name=f"trial-{settings['lr']}", storage_path=settings["scratch"])
    TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=settings["workers"]), run_config=run).fit()
    return {"finished": 1}


class Reused(tune.Trainable):
    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        return {"loss": plain_loop(self.config), "done": True}


def main(kind: str, folder: str, workers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, embedded_ray(2):
        space = {"lr": tune.grid_search(RATES), "folder": Path(folder), "scratch": scratch, "workers": workers}
        # The trial that only starts a trainer must leave both cores to its workers.
        trainable = Reused if kind == "reused" else tune.with_resources(documented, {"node:__internal_head__": 0.01})
        tuning = tune.TuneConfig(max_concurrent_trials=2 // workers, reuse_actors=kind == "reused")
        results = tune.Tuner(
            trainable, param_space=space, tune_config=tuning, run_config=tune.RunConfig(storage_path=scratch, verbose=0)
        ).fit()
        assert len(results) == len(RATES) and not results.errors, results.errors


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
