"""The dialogue task: three phases, and two optimisers that share the memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.data.files import Files
from rayjobs.data.pairs import PairLimits, count_pair_words, encode_pairs, pair_lengths, side_counts, source_texts
from rayjobs.data.readers.base import Reader
from rayjobs.data.readers.pairs import SIDES, pair_reader
from rayjobs.data.records import Encoded, Records
from rayjobs.data.sources import Split
from rayjobs.data.vocabulary import BOS, EOS, PAD, UNK, Vocabulary
from rayjobs.models.dialogue import losses, scores, settings
from rayjobs.models.dialogue.batches import Pairs, Replies, Texts
from rayjobs.models.dialogue.network import Dialogue
from rayjobs.models.layers.decoding import Hypothesis, beam_search
from rayjobs.task import Lane, Phase, Task, device_of, to_device

PREDICT_TOKENS = 1024


class DialogueTask(Task[settings.Settings, settings.Source]):
    Settings = settings.Settings
    Source = settings.Source
    metric = "perplexity"
    modes = MappingProxyType({"distinct_1": "max", "distinct_2": "max"})

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {side: Vocabulary(**self.state[side]) for side in SIDES}

    def reader(self, files: Files, source: settings.Source, split: Split) -> Reader:
        return pair_reader(files, source, split)

    def encoding(self) -> Any:
        return self.settings.model_dump(mode="json", include={"vocab", "share_vocab", *PairLimits.model_fields})

    def survey(self, block: Block[settings.Source]) -> Counter[Any]:
        return count_pair_words(block, lower=self.settings.vocab.lower)

    def fit(self, counts: Mapping[str, Counter[Any]]) -> dict[str, Any]:
        def fitted(side: str) -> Vocabulary:
            sides = SIDES if self.settings.share_vocab else (side,)
            return Vocabulary.fit(side_counts(counts.values(), *sides), self.settings.vocab)

        return {side: fitted(side).state() for side in SIDES}

    def encode(self, block: Block[settings.Source]) -> Encoded:
        return encode_pairs(block, self.vocabularies["src"].encode, self.vocabularies["tgt"].encode, self.settings)

    def lengths(self, records: Records, source: settings.Source) -> np.ndarray:
        return pair_lengths(records)

    def build_model(self) -> Dialogue:
        return Dialogue(len(self.vocabularies["src"]), len(self.vocabularies["tgt"]), self.settings)

    def parameters(self, model: Dialogue) -> Mapping[str, Iterable[nn.Parameter]]:
        # A ModuleList lists a shared embedding once.
        return {
            "discriminator": nn.ModuleList([model.discriminator, model.memory]).parameters(),
            "generator": nn.ModuleList([model.generator, model.memory, model.critic]).parameters(),
        }

    def phases(self) -> list[Phase]:
        second, last = self.settings.discriminator, self.settings.adversarial
        turns = ("discriminator",) * last.discriminator_steps + ("generator",)
        return [
            Phase("likelihood", self.settings.likelihood.share, ("generator",)),
            Phase("discriminator", second.share, ("discriminator",), "discriminator_loss", second.lr_scale),
            Phase("adversarial", last.share, turns, "frozen_reward", last.lr_scale),
        ]

    def enter_phase(self, model: Dialogue, phase: str) -> None:
        if phase == "discriminator" and self.settings.discriminator.from_generator:
            model.discriminator.reader.load_state_dict(model.generator.reader.state_dict())
        if phase == "adversarial":
            model.freeze_judge()

    def collate(self, records: Records, lane: Lane[settings.Source]) -> Pairs:
        replies = Replies.of(records.flat("tgt"), records.lengths("tgt"))
        by_tokens = self.settings.normalize == "tokens" and lane.turn != "discriminator"
        utterances = Texts.of(records.flat("src"), records.lengths("src"))
        return Pairs(utterances, replies, records.numbers.tolist(), len(replies.targets if by_tokens else records))

    def count(self, records: Records, batch: Pairs) -> float:
        return batch.divisor

    def loss(self, model: Dialogue, batch: Pairs, lane: Lane[settings.Source]) -> Tensor:
        chosen, memory = self.settings, model.memory.pooled(batch.utterances)
        if lane.phase == "likelihood":
            return losses.likelihood_loss(model, memory, batch.replies, chosen.label_smoothing, lane)
        sampled = to_device(Replies.listed(losses.draw(model, memory, chosen)), memory.device)
        if lane.turn == "discriminator":
            loss = losses.discriminator_loss(model, memory, batch.replies, sampled, lane)
            forcing = chosen.discriminator.teacher_forcing if lane.phase == "discriminator" else 0
        else:
            last = chosen.adversarial
            advantage, baseline_loss = losses.advantages(model, memory, sampled, last.baseline, lane)
            loss = losses.policy_loss(model, memory, sampled, last.reward_weight * advantage, chosen) + baseline_loss
            forcing = last.teacher_forcing
        if not forcing:
            return loss
        return loss + forcing * losses.likelihood_loss(model, memory, batch.replies, chosen.label_smoothing, lane)

    def evaluate(self, model: Dialogue, batch: Pairs, lane: Lane[settings.Source]) -> Mapping[str, Any]:
        memory = model.memory.pooled(batch.utterances)
        totals = scores.likelihood_totals(model, memory, batch.replies)
        if lane.phase != "likelihood":
            totals |= scores.sample_totals(model, memory, batch, self.settings, frozen=lane.phase == "adversarial")
        if lane.final:
            totals["searched"] = [best.tokens for best in self.search(model, memory)]
        return totals

    def metrics(self, totals: dict[str, Any], source: settings.Source) -> Mapping[str, Any]:
        return scores.metrics_of(totals)

    def search(self, model: Dialogue, memory: Tensor) -> list[Hypothesis]:
        decode = self.settings.decode
        return beam_search(
            model.generator.step,
            model.generator.reader.start(memory),
            torch.full((len(memory),), BOS, device=memory.device),
            eos=EOS,
            banned=(PAD, BOS) if decode.allow_unknown else (PAD, BOS, UNK),
            **decode.model_dump(exclude={"allow_unknown"}),
        )

    def predict(self, model: Dialogue, block: Block[settings.Source]) -> list[Any]:
        ids, lengths = self.vocabularies["src"].encode(source_texts(block))
        utterances = [each[: self.settings.truncate] for each in np.split(ids, lengths.cumsum()[:-1])]
        lengths = np.array([len(each) for each in utterances])
        spoken = np.flatnonzero(lengths)
        results: list[Any] = [{"reply": "", "score": None} for _ in block.rows]
        for group in by_length(lengths[spoken], PREDICT_TOKENS):
            rows = spoken[group]
            texts = Texts.of(np.concatenate([utterances[row] for row in rows]), lengths[rows])
            memory = model.memory.pooled(to_device(texts, device_of(model)))
            for row, best in zip(rows, self.search(model, memory), strict=True):
                results[row] = {"reply": self.vocabularies["tgt"].decode(best.tokens), "score": best.score}
        return results

    def export(self, model: Dialogue, folder: Path) -> None:
        for side, vocabulary in self.vocabularies.items():
            (folder / f"vocab.{side}.txt").write_text("\n".join(vocabulary.words) + "\n", encoding="utf-8")


TASK = DialogueTask
