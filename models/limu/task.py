"""The `limu` task: masked reconstruction of windows, or classification of their pieces."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.records import Encoded, Records
from rayjobs.data.sources import Paths, Split
from rayjobs.errors import UserError
from rayjobs.models.layers.span_masking import choose_spans
from rayjobs.models.limu import settings as config
from rayjobs.models.limu.labels import class_names, class_scores, labelled_pieces, last_tickets
from rayjobs.models.limu.network import Classifier, Embeddings, Encoder, Recognizer, Reconstructor
from rayjobs.models.limu.published import load_published
from rayjobs.models.limu.windows import Parsed, Windows, drawn_shares
from rayjobs.task import Lane, Task, device_of

NORMALIZATION = {"accelerometer": 9.8, "magnetometer_eps": 1e-5}
PREDICT_WINDOWS = 64


def normalize(signals: np.ndarray, accelerometer: float, magnetometer_eps: float) -> np.ndarray:
    """The paper's scaling of [..., channels]. It takes no statistics from the data."""
    signals = signals.astype(np.float32)
    signals[..., :3] /= accelerometer
    signals[..., 6:] /= np.linalg.norm(signals[..., 6:], axis=-1, keepdims=True) + magnetometer_eps
    return signals


def masked(windows: np.ndarray, mask: config.MaskSettings, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """`inputs` like `windows`, the chosen `steps` ([rows, chosen]), and the readings there as `targets`."""
    rows, length, _ = windows.shape
    steps = choose_spans(rng, rows, length, mask.ratio, stop=mask.stop, longest=mask.longest)
    chosen = np.arange(rows)[:, None], steps
    targets = windows[chosen]
    zeroed, replaced = rng.random((2, rows, 1, 1))
    unless_zeroed = np.where(replaced < mask.replace_prob, rng.random(targets.shape, np.float32), targets)
    inputs = windows.copy()
    inputs[chosen] = np.where(zeroed < mask.zero_prob, 0, unless_zeroed)
    return {"inputs": inputs, "steps": steps, "targets": targets}


def _fingerprint(signal: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(signal.tobytes(), digest_size=8).digest()) >> 1


class Limu(Task[config.Settings, config.Source]):
    Settings = config.Settings
    Source = config.Source

    def __init__(self, settings: config.Settings, sources: Mapping[str, config.Source]) -> None:
        super().__init__(settings, sources)
        self.pretraining = settings.mode == "pretrain"
        self.modes = {"macro_f1": "max"}
        if not self.pretraining:
            self.metric, self.init_part = "accuracy", "encoder"
        self.embeddings = Embeddings()
        self._parsed = {name: Parsed() for name in sources}

    def paths(self, source: config.Source, split: Split) -> Paths | None:
        return source.train if split in drawn_shares(self.settings, source) else super().paths(source, split)

    def reader(self, files: Files, source: config.Source, split: Split) -> Windows:
        trained = None
        if self.state and split in drawn_shares(self.settings, source):
            if self.state["split"] != self._split():
                raise UserError("task.split differs from the run's, so its held-out data would hold training windows.")
            trained = None if source.limit else self.state["trained_on"].get(source.name, {}).get("windows")
        parsed = None if split == "predict" else self._parsed[source.name]
        return Windows(files, self.settings, source, split, trained, parsed)

    def _split(self) -> dict[str, Any]:
        return {f"split.{name}": value for name, value in self.settings.split}

    def encoding(self) -> Any:
        # Giving a source its own valid or test files changes what is left to train on.
        drawn = {name: drawn_shares(self.settings, source) for name, source in self.sources.items()}
        later = {"local_heads", "mask", "classifier", "weights", "transfer"}
        return self.settings.model_dump(mode="json", exclude=later) | {"drawn": drawn}

    def survey(self, block: Block[config.Source]) -> Counter[Any]:
        counts = Counter[Any](("subject", row["subject"]) for row in block.rows if row["subject"])
        counts["windows",] = len(block.rows)
        counts["digest",] = sum(_fingerprint(row["signal"]) for row in block.rows)
        if not self.pretraining:
            counts.update(("piece", each.name, each.ticket) for each in labelled_pieces(block, self.settings))
        return counts

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        settings = self.settings
        state: dict[str, Any] = {
            "normalization": NORMALIZATION,
            "shape": settings.model_dump(include={"channels", "rate", "window"})
            | {f"encoder.{name}": value for name, value in settings.encoder},
            "split": self._split(),
            "trained_on": {
                source: {
                    "windows": found["windows",],
                    "digest": f"{found['digest',]:x}",
                    "subjects": sorted(k[1] for k in found if k[0] == "subject"),
                }
                for source, found in counts.items()
            },
        }
        if not self.pretraining:
            state["last_tickets"] = {}
            for source, found in counts.items():
                if not (pieces := [key[1:] for key in found if key[0] == "piece"]):
                    raise UserError(
                        f"sources.{source}.train has no labels. Name their column in sources.{source}.columns.label."
                    )
                state["last_tickets"][source] = last_tickets(pieces, settings.labels, source)
            names = {name for each in state["last_tickets"].values() for name in each}
            state["classes"] = class_names(names, self.sources.values())
        return state

    def inherit(self, fitted: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
        if self.settings.mode == "raw":
            raise UserError("init_from loads an encoder, and task.mode=raw has none. Use frozen or joint.")
        if "trained_on" not in parent:
            raise UserError("init_from must name a run of the limu task.")
        for section in ["shape"] if self.settings.transfer else ["shape", "split"]:
            changed = [
                f"task.{name}={value}" for name, value in parent[section].items() if fitted[section][name] != value
            ]
            if changed:
                risk = (
                    "its encoder needs the same here"
                    if section == "shape"
                    else "it may have seen this run's held-out data"
                )
                raise UserError(f"the run in init_from had {', '.join(changed)}, so {risk}. Set that here too.")
        seen = {each["digest"] for each in parent["trained_on"].values()}
        for source, each in fitted["trained_on"].items():
            if each["digest"] not in seen and not self.settings.transfer:
                raise UserError(
                    f"the run in init_from trained on other windows than sources.{source} does, so it may have seen "
                    "this run's held-out data. Give both the same files, units and limit, or set task.transfer=true "
                    "if it trained on different recordings."
                )
        return fitted | {"normalization": parent["normalization"], "inherited": True}

    def _windows(self, block: Block[config.Source]) -> np.ndarray:
        return normalize(np.stack([row["signal"] for row in block.rows]), **self.state["normalization"])

    def encode(self, block: Block[config.Source]) -> Encoded:
        settings, source = self.settings, block.source.name
        if block.split != "train" and settings.split.by == "subject":
            trained = self.state["trained_on"].get(source, {}).get("subjects", ())
            if shared := {row["subject"] for row in block.rows}.intersection(trained):
                raise UserError(
                    f"{block.piece.file}: subject '{min(shared)}' is also in sources.{source}.train. "
                    "Keep each subject on one side, or set task.split.by=file."
                )
        windows = self._windows(block)
        keys = np.array([_fingerprint(window) for window in windows])
        if self.pretraining:
            return {"window": windows, "key": keys}
        classes = {name: index for index, name in enumerate(self.state["classes"])}
        kept = []
        for piece in labelled_pieces(block, settings):
            if piece.name not in classes:
                block.malformed(piece.row, f"its class '{piece.name}' does not occur in training")
            elif block.split == "train" and piece.ticket > self.state["last_tickets"][source][piece.name]:
                block.skip(piece.row, "piece left unlabelled by task.labels.rate")
            else:
                kept.append((piece.row, piece.start, classes[piece.name]))
        if not kept:
            return []
        rows, starts, labels = np.array(kept).T
        if settings.mode == "frozen":
            return {"window": windows[rows], "key": keys[rows], "start": starts, "label": labels}
        return {"piece": windows[rows[:, None], starts[:, None] + np.arange(settings.piece)], "label": labels}

    def build_model(self) -> nn.Module:
        settings = self.settings
        if self.pretraining:
            return Reconstructor(settings.channels, settings.window, settings.encoder)
        encoder, features = None, int(settings.channels)
        if settings.mode != "raw":
            encoder, features = Encoder(settings.channels, settings.window, settings.encoder), settings.encoder.width
            encoder.requires_grad_(settings.mode == "joint")
        return Recognizer(encoder, Classifier(features, len(self.state["classes"]), settings.classifier))

    def initialize(self, model: Any) -> None:
        if self.settings.local_heads and model.encoder is not None:
            model.encoder.localize(self.settings.local_heads)
        loaded = load_published(model, self.settings.weights)
        if self.settings.mode == "frozen" and "encoder" not in loaded and not self.state.get("inherited"):
            raise UserError("task.mode=frozen needs a trained encoder. Add init_from=RUN, naming a pre-training run.")

    def collate(self, records: Records, lane: Lane[config.Source]) -> dict[str, Any]:
        if not self.pretraining:
            batch = super().collate(records, lane)
            return batch | {name: batch[name].tolist() for name in ("key", "start") if name in batch}
        windows = records.array("window")
        if lane.split == "train":
            parts = [masked(windows, self.settings.mask, lane.rng)]
        else:  # a window's mask is its own, so the score does not move with the batches
            keyed = zip(windows, records.array("key"), strict=True)
            parts = [masked(each[None], config.MaskSettings(), np.random.default_rng(key)) for each, key in keyed]
        return {name: torch.from_numpy(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    def _logits(self, model: Any, batch: dict[str, Any]) -> Tensor:
        if "piece" in batch:
            return model(batch["piece"]).float()
        embedded = self.embeddings.of(model.encoder, batch["window"], batch["key"], batch["start"], self.settings.piece)
        return model.classifier(embedded).float()

    def loss(self, model: Any, batch: dict[str, Any], lane: Lane[config.Source]) -> Tensor:
        if self.pretraining:
            # Every window has as many chosen steps, so the mean of these is the mean over steps and channels.
            return (model(batch["inputs"], batch["steps"]).float() - batch["targets"]).square().mean((1, 2)).sum()
        return nn.functional.cross_entropy(self._logits(model, batch), batch["label"], reduction="sum")

    def evaluate(self, model: Any, batch: dict[str, Any], lane: Lane[config.Source]) -> Mapping[str, Any]:
        if self.pretraining:
            return super().evaluate(model, batch, lane)
        logits, labels = self._logits(model, batch), batch["label"]
        classes = logits.shape[1]
        return {
            "loss": nn.functional.cross_entropy(logits, labels, reduction="sum"),
            "confusion": torch.bincount(labels * classes + logits.argmax(1), minlength=classes**2).cpu().numpy(),
        }

    def metrics(self, totals: dict[str, Any], source: config.Source) -> Mapping[str, Any]:
        means = {"count": totals["count"], "loss": totals["loss"] / totals["count"]}
        if self.pretraining:
            return means
        names = self.state["classes"]
        return means | class_scores(np.asarray(totals["confusion"], np.int64).reshape(len(names), -1), names)

    def predict(self, model: Any, block: Block[config.Source]) -> list[Any]:
        """For each window, its class and those of its pieces. A pre-training run gives its mean embedding."""
        settings, answers = self.settings, list[dict[str, Any]]()
        for windows in torch.from_numpy(self._windows(block)).to(device_of(model)).split(PREDICT_WINDOWS):
            if self.pretraining:
                answers += [{"embedding": each} for each in model.encoder(windows).mean(1).tolist()]
                continue
            inputs, head = (model.encoder(windows), model.classifier) if settings.mode == "frozen" else (windows, model)
            logits = head(inputs.reshape(-1, settings.piece, inputs.shape[2])).float()
            names = self.state["classes"]
            for pieces in logits.softmax(1).unflatten(0, (len(windows), -1)).cpu().numpy():
                mean = pieces.mean(0)
                answer = {"label": names[mean.argmax()], "probability": round(float(mean.max()), 4)}
                answers.append(answer | {"pieces": [names[index] for index in pieces.argmax(1)]})
        seconds = settings.window / settings.rate
        return [
            ({"start": row["start"], "end": round(row["start"] + seconds, 3)} if "start" in row else {}) | answer
            for row, answer in zip(block.rows, answers, strict=True)
        ]


TASK = Limu
