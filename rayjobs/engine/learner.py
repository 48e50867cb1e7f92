"""The model with its optimisers and average: everything in a run that is a tensor."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rayjobs.checkpoints import MODEL, TRAINING, Checkpoint
from rayjobs.config.schema import Config
from rayjobs.data.randomness import key_of
from rayjobs.engine.average import Average
from rayjobs.engine.compiling import compile_in_place
from rayjobs.engine.device import compute_type
from rayjobs.engine.gradients import Entry, Gradients, Work
from rayjobs.engine.group import Group
from rayjobs.engine.guards import new_model
from rayjobs.engine.optimizers import Updater, join_tensors, split_tensors
from rayjobs.engine.weights import deserialise, load_part, serialise
from rayjobs.errors import UserError, suggest
from rayjobs.seeding import seed_everything
from rayjobs.task import Task


class Learner:
    def __init__(self, config: Config, task: Task[Any, Any], group: Group, *, fresh: bool, parent: str | None) -> None:
        self.config = config
        self.task = task
        self.group = group
        seed_everything(key_of(config.seed, "weights"), group.device)
        self.model = new_model(task)
        if fresh:
            task.initialize(self.model)
        if fresh and parent:
            weights = deserialise(Checkpoint.open(parent).weights())
            load_part(self.model, weights, config.init_from.part or task.init_part, parent)
        self.model.to(group.device)
        if config.train.compile:
            compile_in_place(self.model, group.device)
        owned = task.parameters(self.model)
        for name in config.optimizer.each.keys() - owned.keys():
            raise UserError(f"optimizer.each: the task has no optimiser '{name}'. {suggest(name, owned)}")
        self.updaters = {
            name: Updater(config.optimizer.each.get(name, config.optimizer), parameters, group.device)
            for name, parameters in owned.items()
        }
        self.average = Average(self.model, config.train.ema)
        dtype = compute_type(config.train.precision, group.device)
        self.gradients = Gradients(task, self.model, group, config.batch.lanes, dtype)

    def update(
        self,
        turn: str,
        works: Sequence[Work],
        lanes: Counter[str],
        lr: float,
        clip: float | None,
        pause: Callable[[], bool],
    ) -> tuple[list[Entry], bool]:
        """One optimiser's step. Returns this worker's losses, and whether any worker asks to pause."""
        updater = self.updaters[turn]
        if not self.model.training:
            self.model.train()

        def again() -> float:
            entries, _ = self.gradients.compute(works, lanes, updater.parameters, pause)
            return sum(self.group.share(sum(float(total) for _, name, total, _ in entries if name == "loss")))

        result = self.gradients.compute(works, lanes, updater.parameters, pause)
        updater.step(lr, clip, self.gradients.scaler, again)
        self.average.update()
        return result

    def enter_phase(self, phase: str, best: Checkpoint | None) -> None:
        if best:
            load_part(self.model, deserialise(best.weights()), None, best.folder)
        seed_everything(key_of(self.config.seed, "phase", phase), self.group.device)
        self.task.enter_phase(self.model, phase)
        self.average = Average(self.model, self.config.train.ema)

    @torch.no_grad()
    def is_finite(self) -> bool:
        parameters = [each for each in self.model.parameters() if each.requires_grad and each.numel()]
        return bool(torch.stack([each.sum().float() for each in parameters]).isfinite().all())

    def snapshot(self) -> tuple[dict[str, bytes], Any]:
        """A checkpoint's files, and the JSON data that says how the training tensors nest."""
        tensors: dict[str, torch.Tensor] = {}
        with self.average.applied():
            state = {
                "optimizers": {name: updater.state() for name, updater in self.updaters.items()},
                "raw_weights": self.average.values,
                "averaged_steps": self.average.count,
                "scaler": self.gradients.scaler.state_dict(),
            }
            tree = split_tensors(state, "training", tensors)
            return {MODEL: serialise(self.model.state_dict()), TRAINING: serialise(tensors)}, tree

    def load(self, checkpoint: Checkpoint) -> None:
        load_part(self.model, deserialise(checkpoint.weights()), None, checkpoint.folder)
        tensors = {name: tensor.clone() for name, tensor in deserialise(checkpoint.read(TRAINING)).items()}
        state = join_tensors(checkpoint.contents["training"], tensors)
        for name, updater in self.updaters.items():
            updater.load(state["optimizers"][name])
        self.average.load(state["raw_weights"], state["averaged_steps"])
        if state["scaler"]:
            self.gradients.scaler.load_state_dict(state["scaler"])
