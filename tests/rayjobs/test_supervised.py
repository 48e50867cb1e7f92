"""`Supervised`, against plain PyTorch, and a newcomer's mistakes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import rayjobs
from rayjobs import workloads
from rayjobs.errors import UserError
from tests.pages import write_files
from tests.support import history, train

GENERATOR = torch.Generator().manual_seed(0)
X, REAL = torch.randn(11, 4, generator=GENERATOR), torch.randn(11, 3, generator=GENERATOR)
LABELS = REAL.argmax(1)
WEIGHTS = torch.tensor([1.0, 5.0, 0.2])


def config(folder, y=LABELS, **members):
    pairs = TensorDataset(X, y)
    usual = {"model": nn.Linear(4, 3), "criterion": nn.CrossEntropyLoss(), "datasets": {"train": pairs, "valid": pairs}}
    return {
        "cache": str(folder / "cache"),
        "task": type("Mine", (rayjobs.Supervised,), usual | members),
        "sources": {"pairs": {}},
        "batch": {"size": 11, "lanes": 4},
        "optimizer": {"type": "sgd", "lr": 0.5},
        "train": {"steps": 3, "log_every": 1, "eval_every": 3},
    }


@pytest.mark.parametrize(
    ("criterion", "y", "mean"),
    [
        (nn.CrossEntropyLoss(), LABELS, None),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS, None),
        (nn.CrossEntropyLoss(WEIGHTS), REAL.softmax(1), None),
        (nn.CrossEntropyLoss(ignore_index=0), LABELS, None),
        (nn.CrossEntropyLoss(reduction="sum"), LABELS, functional.cross_entropy),
        (nn.CrossEntropyLoss(reduction="none"), LABELS, functional.cross_entropy),
        (functional.cross_entropy, torch.where(torch.arange(11) < 2, LABELS, -100), None),
        (nn.BCEWithLogitsLoss(), (REAL > 0).float(), None),
        (nn.MSELoss(), REAL, None),
        (lambda outputs, y: (outputs - y).abs().mean(), REAL, None),
    ],
)
def test_uneven_lanes_give_a_plain_loops_result(tmp_path, criterion, y, mean):
    settings = config(tmp_path, y, criterion=criterion)
    mine, mean = settings["task"].model, mean or criterion
    before, plain, losses = mine.weight.clone(), copy.deepcopy(mine), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(mean(plain(X), y))
        losses[-1].backward()
        optimizer.step()
    train(settings, tmp_path / "run")
    trained = rayjobs.load(tmp_path / "run")
    torch.testing.assert_close(trained.model.state_dict(), plain.state_dict())
    assert [line["loss"] for line in history(tmp_path / "run")] == pytest.approx([each.item() for each in losses], 1e-5)
    assert trained.evaluate()["loss"] == pytest.approx(mean(plain(X), y).item(), 1e-5)
    assert torch.equal(mine.weight, before)


@pytest.mark.parametrize(
    ("criterion", "y", "answer"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), LABELS, lambda outputs: outputs.argmax(1)),
        (nn.BCEWithLogitsLoss(), (REAL > 0).float(), lambda outputs: (outputs > 0).long()),
        (nn.MSELoss(), REAL, None),
    ],
)
def test_classifiers_score_accuracy_and_predict_labels(tmp_path, criterion, y, answer):
    best = train(config(tmp_path, y, criterion=criterion), tmp_path / "run")["best"]
    trained = rayjobs.load(tmp_path / "run")
    outputs = trained.model(X).detach()
    np.save(tmp_path / "x.npy", X.double())
    for given in (X, X.numpy(), [{"x": x} for x in X], [{"x": x} for x in X.tolist()], tmp_path / "x.npy"):
        torch.testing.assert_close(torch.tensor(trained.predict(given)), answer(outputs) if answer else outputs)
    assert best["metric"] == ("accuracy" if answer else "loss")
    if answer:
        assert best["value"] == pytest.approx((answer(outputs) == y).double().mean().item())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"criterion": None, "loss": nn.CrossEntropyLoss()}, "as `criterion`"),
        ({"criterion": nn.CrossEntropyLoss}, r"CrossEntropyLoss\(\)"),
        ({"model": None}, "needs a network"),
        ({"model": nn.Linear(5, 3)}, r"cannot take a batch of float32 \[3, 4\]"),
        ({"model": nn.Linear(4, 2)}, r"outputs of float32 \[3, 2\].*out of bounds"),
        ({"y": LABELS + 1, "criterion": nn.CrossEntropyLoss(WEIGHTS)}, "label 3"),
        ({"y": LABELS.float()}, r"targets of float32 \[3\]"),
        ({"model": nn.Linear(4, 1), "criterion": nn.MSELoss(), "y": REAL[:, 0]}, "would broadcast"),
        ({"datasets": {"val": X}}, "among train, valid and test"),
        ({"datasets": {"train": DataLoader(TensorDataset(X, LABELS))}}, "gave a DataLoader for sources.pairs.train"),
        ({"datasets": {"train": TensorDataset(X)}}, "to be a pair"),
        ({"augment": lambda self, x, lane: None}, "augment returned nothing"),
        ({"build_model": lambda self: None}, "must return an nn.Module"),
        ({"loss": lambda self, model, batch, lane: model(batch[0]).mean()}, "returns a mean"),
        ({"loss": lambda self, model, batch, lane: functional.cross_entropy(model(batch[0]), batch[1])}, "a mean"),
        ({"knobs": ("noise",), "augment": lambda self, x, lane: x + lane.knobs.get("nosie", 0)}, "mean 'noise'"),
        ({"knobs": ("noise",), "augment": lambda self, x, lane: x + lane.knobs["noise"]}, "Set curriculum.noise"),
        ({"augmnet": lambda self, x, lane: x}, r"test_supervised.py:\d+: nothing calls 'augmnet'.*mean 'augment'"),
        ({"knobs": "noise"}, "Add a comma"),
        ({"Settings": type("Settings", (), {})}, "must subclass rayjobs.Settings"),
    ],
)
def test_mistakes_in_a_class(tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        train(config(tmp_path, **members), tmp_path / "run")


def test_a_helper_may_be_named_nearly_like_a_hook(tmp_path):
    helper = {"augments": lambda self: nn.Linear(4, 3), "build_model": lambda self: self.augments()}
    assert train(config(tmp_path, **helper), tmp_path / "run")["status"] == "finished"


def test_two_runs_cannot_share_a_network(tmp_path):
    settings = config(tmp_path, build_model=lambda self: self.model)
    train(settings, tmp_path / "one")
    with pytest.raises(UserError, match="in use"):
        train(settings, tmp_path / "two")


def test_a_changed_dataset_is_refused(tmp_path):
    for _ in range(2):
        train(config(tmp_path), tmp_path / "run")
    for x, y in ((X, LABELS.roll(1)), (X.roll(1, 0), LABELS)):
        with pytest.raises(UserError, match=r"sources\.pairs\.train: 11 records"):
            train(config(tmp_path, datasets={"train": TensorDataset(x, y)}), tmp_path / "run")


def test_a_network_is_not_a_task(tmp_path):
    with pytest.raises(UserError, match=r"Subclass rayjobs\.Supervised"):
        train(config(tmp_path) | {"task": nn.Linear}, tmp_path / "run")


@pytest.mark.parametrize(
    ("file", "right", "wrong", "message"),
    [
        ("lines.py", "(self):", "(self)", r"lines\.py:15: SyntaxError: expected ':'\. Mend"),
        ("lines.py", "from torch import nn", "", r"lines\.py:12: NameError: name 'nn' is not defined\. Import"),
        ("lines.py", "import torch\n", "import tourch\n", r"lines\.py:2: ModuleNotFoundError.*'tourch'\. Install"),
        ("lines.py", "channels: int", "channels", r"lines\.py:9: .*non-annotated attribute"),
        ("lines.py", "(rayjobs.Supervised)", "", r"is not a Task\. Subclass"),
        ("train.yaml", "py:Lines", "py:Line", r"train\.yaml:2: .*Did you mean 'Lines'"),
        ("train.yaml", "py:Lines", "py", "name the class in that file too"),
        ("train.yaml", "grain:", "grian:", r"curriculum\.grian: .*Did you mean 'grain'"),
    ],
)
def test_mistakes_in_the_tutorials_files(tmp_path, file, right, wrong, message):
    write_files("tutorial.md", tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(right, wrong))
    with pytest.raises(UserError, match=message):
        train(tmp_path / "train.yaml", tmp_path / "run")


def test_a_network_that_a_task_file_makes_is_the_same_in_every_process(tmp_path):
    weights = []
    for name in ("one", "two"):  # each is imported anew, as another process would
        (file := tmp_path / f"{name}.py").write_text(
            "import rayjobs, torch\nclass Own(rayjobs.Supervised):\n    model = torch.nn.Linear(3, 3)\n"
        )
        weights.append(workloads.task_class(f"{file}:Own").model.weight)
    assert torch.equal(*weights)


def test_a_sequence_model_with_its_own_criterion_gets_no_accuracy(tmp_path):
    steps = TensorDataset(torch.ones(6, 5, 2), torch.zeros(6, 5, dtype=torch.long))
    members = {"model": nn.Linear(2, 3), "datasets": {"train": steps, "valid": steps}}
    members["criterion"] = lambda outputs, y: functional.cross_entropy(outputs.transpose(1, 2), y)
    assert train(config(tmp_path, **members), tmp_path / "run")["best"]["metrics"].keys() == {"loss", "count"}
