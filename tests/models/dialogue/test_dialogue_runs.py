"""The starter project through the engine."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayjobs
from rayjobs.config.loading import load_config
from rayjobs.models import dialogue
from rayjobs.models.dialogue.task import DialogueTask
from rayjobs.workloads import write_starter

# Steps 1-4 are likelihood, 5-8 the discriminator's, and 9-17 adversarial, with the generator's turns at 11, 14 and 17.
SMALL = [
    "task.width=8",
    "task.embedding_width=8",
    "task.max_length=12",
    "task.likelihood.share=4",
    "task.discriminator.share=4",
    "task.adversarial.share=9",
    "task.adversarial.discriminator_steps=2",
    "sources.demo.limit=40",
    "batch.size=8",
    "batch.lanes=2",
    "batch.eval_size=200",
    "train.steps=17",
    "train.log_every=1",
    "train.save_every=1",
    "train.keep=17",
    "resources.cpus=1",
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialogue")
    write_starter("dialogue", folder)
    return folder


def train(project, out, *overrides):
    return rayjobs.train(project / "train.yaml", [*SMALL, *overrides], out=out, in_process=True)


@pytest.fixture(scope="module")
def run(project):
    train(project, project / "run")
    return project / "run"


def tensors(run, step, pattern="model"):
    files = sorted(run.glob(f"checkpoints/step-{step:08}/{pattern}.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def history(run):
    return [json.loads(line) | {"seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]


def moved(run, step):
    before, after = tensors(run, step - 1), tensors(run, step)
    return {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("overrides", [[], ["task.adversarial.baseline=average", "train.ema=0.5"]])
def test_resume_is_exact_in_each_phase_at_its_ends_and_between_turns(project, run, tmp_path, monkeypatch, overrides):
    reference = tmp_path / "reference" if overrides else run
    train(project, reference, *overrides)
    crashes, loss, steps = [3, 5, 7, 9, 10, 11, 12, 15], DialogueTask.loss, []

    def crashing(self, model, batch, lane):
        if crashes and lane.step == crashes[0]:
            raise RuntimeError(f"crash at {crashes.pop(0)}")
        steps.append(lane.step)
        return loss(self, model, batch, lane)

    monkeypatch.setattr(DialogueTask, "loss", crashing)
    while crashes:
        with pytest.raises(Exception, match="crash at"):
            train(project, tmp_path / "resumed", *overrides)
    train(project, tmp_path / "resumed", *overrides)
    assert steps == sorted([*range(1, 18)] * 2)  # each lane ran once, so every start was a resume
    torch.testing.assert_close(tensors(tmp_path / "resumed", 17, "*"), tensors(reference, 17, "*"), rtol=0, atol=0)
    assert history(tmp_path / "resumed") == history(reference)


def test_both_optimisers_move_the_memory_and_otherwise_only_their_own_network(run):
    assert moved(run, 3) == {"memory", "generator"}
    assert moved(run, 7) == moved(run, 10) == moved(run, 12) == {"memory", "discriminator"}
    assert moved(run, 11) == moved(run, 14) == {"memory", "generator", "critic"}


def test_the_judge_is_the_discriminator_and_memory_that_the_last_phase_began_with(run):
    start, end = tensors(run, 8), tensors(run, 17)
    judge = {name.removeprefix("judge."): tensor for name, tensor in end.items() if name.startswith("judge.")}
    expected = {name: tensor for name, tensor in start.items() if name.startswith(("memory.", "discriminator."))}
    torch.testing.assert_close(judge, expected, rtol=0, atol=0)


def test_the_frozen_reward_starts_at_the_discriminator_phases_reward(project, run, tmp_path):
    after = train(project, tmp_path, f"init_from={run}/checkpoints/step-00000008", "train.steps=0")
    assert after["best"]["value"] == history(run)[7]["valid/reward"]


def test_the_model_that_is_kept_comes_from_the_last_phase(run):
    assert [line["phase"] for line in history(run)] == ["likelihood"] * 4 + ["discriminator"] * 4 + ["adversarial"] * 9
    assert rayjobs.load(run).step == 17


def test_scores_do_not_depend_on_the_batch_size(run):
    settings = ["task.decode.max_length=6"]
    whole, parts = (rayjobs.load(run, [*settings, f"batch.eval_size={size}"]).evaluate() for size in (200, 33))
    assert {"perplexity", "accuracy", "discriminator_accuracy", "reward", "distinct_2", "beam_distinct_2"} < set(whole)
    assert parts == pytest.approx(whole, rel=1e-5)


def test_an_untrained_models_perplexity_is_near_the_vocabulary_size(project, tmp_path):
    summary = train(project, tmp_path, "train.steps=0")
    words = len(rayjobs.load(tmp_path).task.vocabularies["tgt"])
    assert summary["best"]["metrics"]["perplexity"] == pytest.approx(words, rel=0.05)


@pytest.mark.parametrize("normalize", ["sentences", "tokens"])
def test_accumulation_equals_one_large_batch(project, tmp_path, normalize):
    plain = ["task.dropout=0", "optimizer.type=sgd", "optimizer.lr=0.5", "optimizer.clip=null", "train.steps=3"]
    only = ["task.discriminator.share=0", "task.adversarial.share=0", f"task.normalize={normalize}"]
    for lanes in (1, 3):
        train(project, tmp_path / str(lanes), *plain, *only, f"batch.lanes={lanes}")
    torch.testing.assert_close(tensors(tmp_path / "1", 3), tensors(tmp_path / "3", 3), rtol=0, atol=1e-5)


def test_shared_and_frozen_embeddings_train_and_export(project, tmp_path):
    train(
        project, tmp_path / "run", "task.share_vocab=true", "task.share_embeddings=true", "task.freeze_embeddings=true"
    )
    first, last = (rayjobs.load(tmp_path / "run", checkpoint=step) for step in (1, 17))
    assert torch.equal(first.model.memory.embedding.weight, last.model.generator.reader.embedding.weight)
    last.export(tmp_path / "export")
    assert (tmp_path / "export/vocab.tgt.txt").read_text().splitlines() == last.task.vocabularies["src"].words
    assert rayjobs.load(tmp_path / "export").predict(["how are you ?"]) == last.predict(["how are you ?"])


def test_the_starter_learns_to_take_up_the_subject(project, tmp_path):
    rayjobs.train(project / "train.yaml", ["resources.cpus=1"], out=tmp_path, in_process=True)
    asked = {
        "fish": "who made the fish ?",
        "museum": "hello , where is the museum ?",
        "friday": "are you free on friday ?",
    }
    for subject, result in zip(asked, rayjobs.load(tmp_path).predict(asked.values()), strict=True):
        assert subject in result["reply"].split()


@pytest.mark.parametrize("recipe", sorted(Path(dialogue.__file__).parent.rglob("*.yaml")), ids=lambda path: path.name)
def test_the_recipes_are_valid(recipe):
    assert load_config(recipe).task.type == "dialogue"
