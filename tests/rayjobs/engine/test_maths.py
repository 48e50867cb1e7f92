"""The engine beside formulas and plain PyTorch loops."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import rayjobs
from rayjobs.config.schema import Schedule
from rayjobs.engine.optimizers import _CLASSES
from rayjobs.engine.schedule import Timeline, lr_factor
from rayjobs.task import Phase
from tests.support import assert_same_weights, history, numbered, toy_config, trace, train, weights, write_lines
from tests.toy import FromDataset


def untrained(config, out):
    train(config, out, {"train.steps": 0})
    return rayjobs.load(out).model.train()


def plain_loss(model, lines, source):
    tokens = torch.tensor([int(word) for line in lines for word in line.split()])
    return functional.cross_entropy(model(tokens, source), tokens % 3)


@pytest.mark.parametrize("pairs", [8, 6])
@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_lanes_equal_one_large_batch(tmp_path, pairs, lanes):
    config = toy_config(tmp_path, batch={"lanes": lanes}, train={"steps": 1})
    lines = [" ".join(str(line + at) for at in range(2 if line < 4 else 40)) for line in range(pairs)]
    write_lines(tmp_path / "a.txt", lines)
    model = untrained(config, tmp_path / "start")
    loss = plain_loss(model, lines, "a")
    loss.backward()
    train(config, tmp_path / "run")
    expected = {name: each.detach() - 0.5 * each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(weights(tmp_path / "run"), expected, rtol=0, atol=1e-6)
    assert history(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)


def test_a_mixed_run_equals_a_plain_loop_with_clipping_warmup_and_ema(tmp_path):
    config = toy_config(
        tmp_path,
        {"a": 50, "b": 13},
        batch={"lanes": 4},
        optimizer={"type": "adamw", "lr": 0.01, "clip": 0.2, "weight_decay": 0.1},
        schedule={"warmup": 4},
        train={"steps": 12, "ema": 0.9},
    )
    config["sources"]["b"]["ratio"] = 0.2
    model = untrained(config, tmp_path / "start")
    train(config, tmp_path / "run")
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    average = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
    for step in range(1, 13):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.01 * min(step / 4, 1)
        for source in "ab":
            if lanes := [line for line in trace(tmp_path / "run") if (line["step"], line["source"]) == (step, source)]:
                lines = [numbered(50)[number] for lane in lanes for number in lane["records"]]
                (plain_loss(model, lines, source) * len(lanes) / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        average = {name: 0.9 * average[name] + 0.1 * each.detach() for name, each in model.named_parameters()}
    corrected = {name: each / (1 - 0.9**12) for name, each in average.items()}
    torch.testing.assert_close(weights(tmp_path / "run"), corrected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", sorted(_CLASSES))
def test_every_torch_optimiser_learns_and_resumes(tmp_path, name):
    settings = {"type": name, "lr": {"adadelta": 1.0, "lbfgs": 0.1}.get(name, 0.02)}
    settings |= {"sgd": {"momentum": 0.9}, "lbfgs": {"options": {"max_iter": 2}}}.get(name, {})
    config = toy_config(
        tmp_path, {"a": 8} if name == "lbfgs" else {"a": 8, "b": 8}, optimizer=settings, train={"steps": 8}
    )
    train(config, tmp_path / "whole")
    train(config, tmp_path / "parts", {"train.steps": 3})
    train(config, tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    losses = [line["loss/a"] for line in history(tmp_path / "whole") if "loss/a" in line]
    assert losses[-1] < losses[0]


def test_an_unknown_optimiser_or_argument_is_refused(tmp_path):
    with pytest.raises(rayjobs.UserError, match="Did you mean 'adamw'"):
        train(toy_config(tmp_path, optimizer={"type": "adamww"}), tmp_path / "run")
    with pytest.raises(rayjobs.UserError, match="sgd takes no 'betas'"):
        train(toy_config(tmp_path, optimizer={"betas": [0.9, 0.9]}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_published_schedules():
    halving = Schedule(type="step", after=5, every=1, unit="epochs")
    assert [0.5 * lr_factor(halving, 1, 100, epoch) for epoch in range(10)] == [0.5] * 5 + [
        0.25,
        0.125,
        0.0625,
        0.03125,
        0.015625,
    ]
    noam = [
        2 * lr_factor(Schedule(type="inverse_sqrt", width=512, warmup=8000), step, 10**5, 0)
        for step in (1, 8000, 32_000)
    ]
    assert noam == pytest.approx([1.235e-7, 9.882e-4, 9.882e-4 / 2], rel=1e-3)
    bert = Schedule(type="linear", warmup=0.1, from_start=True)
    assert [lr_factor(bert, step, 1000, 0) for step in (50, 100, 1000)] == pytest.approx([0.5, 0.9, 0])
    cosine = Schedule(type="cosine", warmup=10, floor=0.1)
    assert [lr_factor(cosine, step, 110, 0) for step in (5, 10, 11, 61)] == pytest.approx([0.5, 1, 1, 0.55])


def test_phases_split_the_steps():
    timeline = Timeline.of([Phase("a", 2), Phase("b", 0), Phase("c", 1)], 10, 4)
    assert timeline.lengths == {"a": 6, "c": 4}
    assert timeline.evaluations() == [4, 6, 10]


def test_buffers_follow_lane_zero(tmp_path):
    config = toy_config(tmp_path, task="Toy", batch={"lanes": 2}, train={"steps": 1})
    config["task"]["batch_norm"] = True
    model = untrained(config, tmp_path / "start")
    train(config, tmp_path / "run")
    plain_loss(model, [numbered(50)[number] for number in trace(tmp_path / "run")[0]["records"]], "a")
    torch.testing.assert_close(weights(tmp_path / "run")["norm.running_mean"], model.norm.running_mean)
    assert weights(tmp_path / "run")["norm.num_batches_tracked"] == 1


def test_divergence_stops_the_run_and_keeps_the_best(tmp_path):
    curve = {"shape": "stages", "values": [1, 1e300], "lengths": [4]}
    config = toy_config(tmp_path, curriculum={"scale": curve}, train={"steps": 50, "eval_every": 2})
    with pytest.raises(rayjobs.RunFailed, match="diverged by step 5"):
        train(config, tmp_path / "run")
    assert history(tmp_path / "run")[-1]["loss"] is None
    assert math.isfinite(rayjobs.load(tmp_path / "run", checkpoint="last").evaluate()["loss"])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_reduced_precision_learns_and_resumes(tmp_path, precision):
    config = toy_config(tmp_path, {"a": 8}, optimizer={"type": "adam", "lr": 0.05}, train={"precision": precision})
    train(config, tmp_path / "whole")
    train(config, tmp_path / "parts", {"train.steps": 4})
    train(config, tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert history(tmp_path / "whole")[-1]["loss"] < history(tmp_path / "whole")[0]["loss"]


def test_a_map_style_dataset_needs_no_files(tmp_path):
    config = toy_config(tmp_path, task="FromDataset", train={"steps": 40}) | {"sources": {"line": {}}}
    assert train(config, tmp_path / "whole")["best"]["value"] < 0.01
    train(config, tmp_path / "parts", {"train.steps": 7})
    train(config, tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_dataset_is_built_once_and_alike_in_every_process(tmp_path):
    built = []

    class Random(FromDataset):
        def dataset(self, source, split):
            built.append((split, (x := torch.randn(20, 1)).sum().item()))
            return self.Noisy(x, x)

    config = toy_config(tmp_path) | {"task": {"type": Random}, "sources": {"line": {}}}
    train(config, tmp_path / "run")
    assert len(built) == 4  # each split, in prepare and in the engine
    assert len({total for _, total in built}) == 1


def test_a_parameter_in_another_memory_order_resumes_exactly(tmp_path):
    class Transposed(FromDataset):
        def build_model(self):
            model = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
            model[1].weight = torch.nn.Parameter(torch.randn(3, 4).T)
            return model

    config = toy_config(tmp_path, optimizer={"type": "adamw", "lr": 0.01})
    config |= {"task": {"type": Transposed}, "sources": {"line": {}}}
    train(config, tmp_path / "whole")
    train(config, tmp_path / "parts", {"train.steps": 5})
    train(config, tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_misspelt_metric_fails_before_step_one(tmp_path):
    with pytest.raises(rayjobs.UserError, match=r"no number called 'val_loss'\. Did you mean 'loss'"):
        train(toy_config(tmp_path, train={"metric": "val_loss"}), tmp_path / "run")
    assert history(tmp_path / "run") == []


def test_in_process_a_debugger_stops_in_the_task(tmp_path):
    stops, before = [], sys.gettrace()

    def debugger(frame, *_):
        if frame.f_code.co_name == "loss" and frame.f_locals["lane"].split == "train":
            stops.append(frame.f_locals["lane"].step)

    sys.settrace(debugger)
    try:
        train(toy_config(tmp_path, train={"steps": 2}), tmp_path / "run")
    finally:
        sys.settrace(before)
    assert stops == [1, 2]


def test_the_engine_never_imports_ray():
    code = "import sys, rayjobs.engine.worker, rayjobs.trained, rayjobs.training; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
