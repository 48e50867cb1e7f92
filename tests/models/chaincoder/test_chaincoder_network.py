import ast
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from rayjobs.data.blocks import Block
from rayjobs.data.curves import Triangle
from rayjobs.data.records import Records
from rayjobs.errors import UserError
from rayjobs.models import chaincoder
from rayjobs.models.chaincoder import batches
from rayjobs.models.chaincoder.examples import align
from rayjobs.models.chaincoder.generate import problems
from rayjobs.models.chaincoder.network import ProblemEncoder, ProgramDecoder
from rayjobs.models.chaincoder.settings import Settings, Source
from rayjobs.models.chaincoder.task import ChainCoderTask
from rayjobs.models.chaincoder.vocabulary import BOS, EOS, SEP
from rayjobs.task import Lane

SOURCE = Source(name="problems")


def recipe(name):
    return yaml.safe_load((Path(chaincoder.__file__).parent / name).read_text())


def prepared(**settings):
    task = ChainCoderTask(Settings(width=16, decoder_width=8, heads=2, positions=800, **settings), {"problems": SOURCE})
    block = Block(SOURCE, "train", list(problems("train", 3)))
    task.state = task.fit({"problems": task.survey(block)})
    torch.manual_seed(0)
    return task, Records.of(task.encode(block)), task.build_model()


def lane(split="train", **knobs):
    return Lane(SOURCE, split, np.random.default_rng(0), knobs=knobs)


@pytest.mark.parametrize("name", ["codecontests.yaml", "original.yaml"])
@pytest.mark.parametrize(
    ("knob", "first", "cycle", "mean"),
    [
        ("io", "28,24,16,8,4,12,20,28,28,20,8,1,8,16,24,28,20,12,4,4,12,20,28,24,16,8,1,8,20,28", 37, 15.95),
        ("code", "7,7,6,5,5,4,3,2,1,1,1,1,2,3,4,5,6,7,7,7,7,6,5,4,3,3,2,1,1,1", 187, 3.99),
    ],
)
def test_the_published_schedules(name, knob, first, cycle, mean):
    curve = Triangle(**recipe(name)["curriculum"][knob])
    counts = [batches.snap(knob, curve.at(epoch), curve.amplitude) for epoch in range(2 * cycle)]
    assert curve.unit == "epochs" and ",".join(map(str, counts[:30])) == first
    assert counts[:cycle] == counts[cycle:] and round(np.mean(counts), 2) == mean


def test_grids():
    assert [batches.snap("io", value, 12.5) for value in (0, 2.5, 2.6, 6, 12.5)] == [1, 1, 4, 4, 12]
    assert [batches.snap("code", value, 3.5) for value in (0, 1.5, 3.5)] == [1, 1, 3]
    assert [batches.snap("io", value, None) for value in (0, 3, 8)] == [1, 3, 8]
    for knob, amplitude in (("io", 4), ("code", 1)):
        with pytest.raises(UserError, match=f"curriculum.{knob}.amplitude must exceed"):
            batches.snap(knob, 1, amplitude)


def test_draws_repeat_only_when_there_are_too_few():
    rng = np.random.default_rng(0)
    assert sorted(batches.draw(range(9), 9, rng)) == list(range(9))
    assert len(batches.draw(range(2), 9, rng)) == 9


def test_the_published_sizes():
    def size(*modules):
        return sum(weight.numel() for module in modules for weight in module.parameters())

    settings = Settings(**{key: value for key, value in recipe("original.yaml")["task"].items() if key != "type"})
    with torch.device("meta"):
        encoder, decoder = ProblemEncoder(settings, 10, 1024), ProgramDecoder(settings, 10)
    assert round(size(decoder.stack) / 1e9, 2) == 1.00
    assert round(size(encoder.stack, encoder.samples.stack) / 1e6) == 57


def torch_layers(stack, x, memory=None):
    """A stack on one unpadded batch, [rows, length, width], through torch's own attention."""
    width, heads = stack.shape.width, stack.shape.heads

    def attend(x, source, weights, biases, output, mask=None):
        x, source = x.transpose(0, 1), source.transpose(0, 1)
        arguments = (None, torch.cat(biases), None, None, False, 0.0, output.weight, output.bias)
        separate = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), weights, strict=True))
        return nn.functional.multi_head_attention_forward(
            x, source, source, width, heads, *arguments, attn_mask=mask, use_separate_proj_weight=True, **separate
        )[0].transpose(0, 1)

    for block in stack.blocks:
        own, mask = block.attention, None if memory is None else torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        x = block.attention_norm(x + attend(x, x, own.project.weight.chunk(3), [own.project.bias], own.output, mask))
        if memory is not None:
            query, project = block.cross.query, block.cross.project
            weights = query.weight, *project.weight.chunk(2)
            x = block.cross_norm(x + attend(x, memory, weights, [query.bias, project.bias], block.cross.output))
        x = block.feed_forward_norm(x + block.feed_forward(x))
    return x


def test_the_batched_loss_is_that_of_one_problem_and_one_program_at_a_time():
    task, records, model = prepared()
    encoder, decoder, expected = model.encoder, model.decoder, 0

    def placed(module, x):
        return module.placed(x, torch.arange(x.shape[-2]))

    columns = batches.parts(records, "examples"), batches.parts(records, "programs"), records.values("description")
    for examples, programs, words in zip(*columns, strict=True):
        grid = torch.from_numpy(
            align([each.reshape(-1, 2) for each in examples[:4]], task.coder.vocabulary.first_frame, 99)
        )
        samples = encoder.samples
        merged = sum(
            torch_layers(samples.stack, placed(samples, samples.embedding(ids.T)))[:, 0] for ids in grid.unbind(2)
        )
        memory = torch_layers(
            encoder.stack, placed(encoder, torch.cat([encoder.description(torch.tensor(words)), merged]))[None]
        )
        for program in map(torch.from_numpy, programs):
            states = torch_layers(decoder.stack, placed(decoder, decoder.embedding(program[:-1]))[None], memory)[0]
            logits = states @ decoder.embedding.weight.T + decoder.bias
            expected += nn.functional.cross_entropy(logits, program[1:], reduction="sum")
    loss = task.loss(model, task.collate(records, lane("valid")), lane("valid"))
    torch.testing.assert_close(loss, expected)
    weights = [encoder.samples.embedding.weight, encoder.description.weight, decoder.embedding.weight]
    for ours, theirs in zip(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("io", "code"), [(1, 1), (28, 7)])
def test_knobs_set_the_counts_and_the_encoder_runs_once_per_problem(io, code):
    task, records, model = prepared()
    batch, calls = task.collate(records, lane(io=io, code=code)), []
    model.encoder.stack.register_forward_hook(lambda _, given, __: calls.append(given[1].rows))
    with torch.autocast("cpu"):
        assert task.loss(model, batch, lane()).isfinite()
    assert calls == [3] and batch.prompt.columns.shape[1] == io
    assert (batch.targets.inputs == BOS).sum() == (batch.targets.outputs == EOS).sum() == 3 * code


def test_without_the_coarse_parts_a_target_is_still_the_same_program():
    trees = []
    for coarse, separators in ((True, 3), (False, 1)):
        task, records, _ = prepared(coarse=coarse, programs=1)
        outputs = task.collate(records.take(np.array([0])), lane("valid")).targets.outputs.tolist()
        assert outputs.count(SEP) == separators
        trees.append(ast.dump(task.coder.vocabulary.decode(outputs)))
    assert trees[0] == trees[1]


@torch.no_grad()
def test_decoding_step_by_step_gives_the_training_logits():
    task, records, model = prepared(programs=1)
    batch = task.collate(records.take(np.array([1])), lane("valid"))
    inputs, _, layout, readers = batch.targets
    whole = model(batch.prompt, inputs, layout, readers) @ model.decoder.embedding.weight.T
    cache = model.decoder.stack.start(model.encoder(batch.prompt))
    torch.testing.assert_close(torch.cat([model.decoder.step(token[None], cache)[0] for token in inputs]), whole)
