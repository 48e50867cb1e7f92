"""Helpers for tests of the core."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rayjobs
from rayjobs import locating, starting
from rayjobs.checkpoints import Checkpoint
from rayjobs.config.document import to_yaml
from rayjobs.config.loading import load_config
from rayjobs.engine.weights import deserialise
from rayjobs.errors import Stopped
from rayjobs.job import Instruction

TOY = Path(__file__).with_name("toy.py")


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))
    return str(file)


def numbered(count, start=0):
    """Lines of 2 to 6 numbers, the first of which is the line's own."""
    return [" ".join(str(start + line + 7 * at) for at in range(2 + line % 5)) for line in range(count)]


def toy_config(folder, sizes=None, task="Toy", **sections):
    """A config for the toy task with one source per entry of `sizes`. Sections are laid over the defaults."""
    sources = {
        name: {"train": write_lines(folder / f"{name}.txt", numbered(size))}
        for name, size in (sizes or {"a": 50}).items()
    }
    next(iter(sources.values()))["valid"] = write_lines(folder / "valid.txt", numbered(11))
    config = {
        "cache": str(folder / "cache"),
        "task": {"type": f"{TOY}:{task}"},
        "sources": sources,
        "batch": {"size": 8},
        "optimizer": {"type": "sgd", "lr": 0.5},
        "train": {"steps": 10, "log_every": 1, "eval_every": 1000, "trace": True},
        "resources": {"cpus": 1},
    }
    return config | {
        name: config.get(name, {}) | each if isinstance(each, dict) else each for name, each in sections.items()
    }


def rich_config(folder, **train_settings):
    """Dropout, mixing, a curriculum, EMA, a schedule, buffers and accumulation, all at once."""
    config = toy_config(
        folder,
        {"a": 50, "b": 13},
        batch={"size": 10, "lanes": 2},
        curriculum={"scale": {"shape": "triangle", "amplitude": 2, "low": 0.5, "period": 7}},
        optimizer={"type": "adamw", "lr": 0.05, "clip": 1},
        schedule={"type": "cosine", "warmup": 5},
        train={"steps": 30, "ema": 0.9, "eval_every": 8, "save_every": 5, "log_every": 3} | train_settings,
    )
    config["task"] |= {"dropout": 0.3, "batch_norm": True}
    return config


def train(config, out, overrides=()):
    return rayjobs.train(config, overrides, out=out, in_process=True)


def train_on(gang, config, out, overrides=(), until=None):
    """Train on a gang that is already running, and return the last report."""
    from rayjobs.hosts.gang import packed

    config = load_config(config, overrides)
    state = starting.resumable_state(config, str(out))
    prepared = starting.prepare(starting.checked_preparation(config, starting.cache_folder(config)), map, state)
    job, _ = starting.open_run(config, str(out), prepared, resuming=state is not None)
    return gang.line.ask(packed(job), Instruction(until or job.steps))


def _train_in_child(config, out, overrides):
    try:
        train(config, out, overrides)
    except Stopped as stop:
        sys.exit(128 + stop.signal)


def start_training(config, out, overrides=()):
    """A real process that can be killed. It is forked from one that has paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "rayjobs.starting", "rayjobs.training", "tests.support"])
    process = context.Process(target=_train_in_child, args=(config, str(out), overrides))
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def history(out):
    return [
        {key: value for key, value in line.items() if key != "seconds"} for line in read_lines(out / "metrics.jsonl")
    ]


def trace(out):
    return read_lines(out / "trace.jsonl")


def weights(out, checkpoint="last"):
    return deserialise(Checkpoint.open(locating.locate(out, checkpoint).checkpoint).weights())


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def assert_same_run(one, other):
    assert history(one) == history(other)
    assert trace(one) == trace(other)
    assert_same_weights(one, other)


def assert_same_experiment(one, other):
    assert trace(one) == trace(other)
    assert_same_weights(one, other, tolerance=1e-5)
    assert history(one) == [pytest.approx(line, rel=1e-5) for line in history(other)]


def environment(cluster=None):
    """For a process that uses the given cluster, or else an embedded Ray and none of the tests' own precautions."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    return own | (cluster or {})


def command(*arguments, cwd=None, env=None, prefix=()):
    line = [*prefix, sys.executable, "-m", "rayjobs", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=environment(env), capture_output=True, text=True, timeout=400)


def scripted_sweep(folder, curves, steps, every=1, mode="min"):
    """A sweep with one trial per curve, whose evaluations give that curve's scores."""
    train = {"steps": steps, "eval_every": every, "metric": "score", "mode": mode}
    config = toy_config(folder, train=train, search={"reduction": 3, "space": {"task.scores": {"grid": curves}}})
    config["task"]["every"] = every
    return config


def write_config(file, config):
    file.write_text(to_yaml(config))
    return file


def population_sweep(folder):
    space = {
        "optimizer.lr": {"loguniform": [0.01, 1]},
        "sources.b.ratio": {"uniform": [0, 2]},
        "curriculum.scale.amplitude": {"choice": [1, 2, 3]},
        "task.width": {"randint": [6, 9]},
    }
    config = toy_config(
        folder,
        {"a": 50, "b": 13},
        batch={"lanes": 2},
        curriculum={"scale": {"shape": "triangle", "amplitude": 2, "low": 1, "period": 4}},
        optimizer={"momentum": 0.5},
        train={"steps": 18, "eval_every": 3},
        search={"scheduler": "pbt", "trials": 4, "space": space},
    )
    config["task"]["dropout"] = 0.1
    return config
