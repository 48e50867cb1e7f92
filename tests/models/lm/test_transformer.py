import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import rayjobs
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.data.blocks import Block
from rayjobs.data.records import Records
from rayjobs.errors import Stopped, UserError
from rayjobs.models.lm.gpt2 import their_weights
from rayjobs.models.lm.sequences import packed_batch
from rayjobs.models.lm.settings import Settings
from rayjobs.models.lm.transformer import Transformer
from rayjobs.task import Lane, to_device
from tests.models.lm.test_lm import SENTENCES, TOKENS, config_of
from tests.models.test_every_workload import stopping_at
from tests.support import assert_same_run, assert_same_weights, history, train, write_lines

ODD_TEXTS = [
    "The COW  moos\tnow",
    "a <eos> b <pad> c<unk>d <EOS>",
    "the\x1fcat\u2003purrs ΟΔΟΣ",
    "naïve 猫 <|endoftext|>",
]


def transformer(folder, steps=60, **task):
    config = config_of(folder, steps, **{"architecture": "transformer", "layers": 2, "heads": 2, "window": 12} | task)
    return config | {"optimizer": {"lr": 0.01}}


def trained(folder, steps=60, **task):
    train(transformer(folder, steps, **task), folder / "run")
    return rayjobs.load(folder / "run")


def write_tokenizer(folder, specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(SENTENCES, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(specials)
    if "[CLS]" in specials:
        tokenizer.post_processor = processors.BertProcessing(
            *((each, tokenizer.token_to_id(each)) for each in ("[SEP]", "[CLS]"))
        )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def their_loss(model, ids):
    ids = torch.as_tensor(ids).long()
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum").item()


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("task", [{"window": 7}, {"window": 100}, {"window": 0}, {"window": 0, "max_length": 3}])
def test_every_token_is_scored_once_whatever_the_batch(tmp_path, task):
    trained(tmp_path, 5, **task)
    scores = [rayjobs.load(tmp_path / "run", {"batch.eval_size": size}).evaluate() for size in (1, 20, 5000)]
    assert [each["tokens"] for each in scores] == [TOKENS] * 3
    assert [each["perplexity"] for each in scores] == pytest.approx([scores[0]["perplexity"]] * 3, rel=1e-5)


def test_documents_fill_windows_and_a_short_one_keeps_the_shapes(tmp_path):
    loaded = trained(tmp_path, 1, window=4)
    task, source = loaded.task, loaded.config.main
    documents = ["the cat\n\npurrs now", "the dog barks at night"]
    records = Records.of(task.encode(Block(source, "train", [{"text": each} for each in documents])))
    whole, ragged = (task.collate(each, Lane(source, "train", None)) for each in (records.take(np.arange(2)), records))
    assert task.codec.decode(ragged["targets"].tolist()) == "the cat purrs now <eos> the dog barks at night <eos>"
    assert task.codec.decode(whole["inputs"].tolist()) == "<eos> the cat purrs now <eos> the dog"
    assert (set(whole), len(ragged["inputs"])) == ({"inputs", "targets", "layout"}, 12)
    assert whole["layout"].mask is ragged["layout"].mask is None


def test_text_json_lines_and_parquet_give_the_same_run(tmp_path):
    config = transformer(tmp_path, 3)
    write_lines(tmp_path / "train.jsonl", [json.dumps({"id": 1, "text": each}) for each in SENTENCES * 8])
    pq.write_table(pa.table({"text": SENTENCES * 8}), tmp_path / "train.parquet")
    for kind in ("txt", "jsonl", "parquet"):
        train(config, tmp_path / kind, {"sources.a.train": str(tmp_path / f"train.{kind}")})
        assert_same_weights(tmp_path / kind, tmp_path / "txt")


def test_gpt2_small_has_its_published_size():
    with torch.device("meta"):
        model = Transformer(load_config(workloads.PACKAGE / "models/lm/gpt2-small.yaml").task, 50_257)
    assert len(model.output) == 50_304
    assert sum(each.numel() for each in model.parameters()) - 47 * 768 == 124_439_808


def test_weights_start_as_gpt2s_do(transformers):
    torch.manual_seed(0)
    ours = Transformer(Settings(architecture="transformer", width=64, layers=3, window=100), 100)
    config = transformers.GPT2Config(vocab_size=100, n_positions=100, n_embd=64, n_layer=3, n_head=4)
    theirs = transformers.GPT2LMHeadModel(config).state_dict()
    for name, weight in their_weights(ours).items():
        torch.testing.assert_close(torch.std_mean(weight), torch.std_mean(theirs[name]), rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("task", [{}, {"window": 0, "sampled": 6}])
def test_resume_is_exact_and_checkpointing_changes_nothing(tmp_path, monkeypatch, task):
    config = transformer(tmp_path, 8, dropout=0.2, attention_dropout=0.1, **task) | {
        "curriculum": {"length": {"shape": "triangle", "amplitude": 12, "period": 4}}
    }
    config["batch"]["lanes"], config["train"]["trace"] = 3, True
    train(config, tmp_path / "whole")
    with monkeypatch.context() as patched, pytest.raises(Stopped):
        stopping_at(patched, (3,))
        train(config, tmp_path / "parts")
    train(config, tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    train(config, tmp_path / "recomputed", {"task.checkpoint": True})
    assert_same_weights(tmp_path / "recomputed", tmp_path / "whole", tolerance=1e-6)


def test_lanes_do_not_change_the_result_and_the_length_knob_drops_nothing(tmp_path):
    config = transformer(tmp_path, 8, window=10) | {"optimizer": {"type": "sgd", "lr": 0.1}}
    for name, changes in {"one": {}, "three": {"batch.lanes": 3}, "cut": {"curriculum.length": 4}}.items():
        train(config, tmp_path / name, changes)
    assert_same_weights(tmp_path / "three", tmp_path / "one", tolerance=1e-5)
    whole, cut = history(tmp_path / "one"), history(tmp_path / "cut")
    assert [line["tokens"] for line in cut] == [line["tokens"] for line in whole]
    assert cut[-1]["loss"] != whole[-1]["loss"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"bidirectional": True}, "bidirectional is a setting of architecture: recurrent"),
        ({"bias": True}, "bias is a setting of architecture: recurrent"),
        ({"architecture": "recurrent"}, "heads is a setting of architecture: transformer"),
        ({"heads": 3}, r"heads \(3\) must divide width \(16\)"),
        ({"positions": 8}, "lower window to 8"),
        ({"positions": 8, "window": 0}, "lower max_length to 7"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, task, message):
    with pytest.raises(UserError, match=message):
        load_config(transformer(tmp_path, **task))


def test_choices_and_continuations(tmp_path):
    loaded = trained(tmp_path, 150, window=0, generate=5)
    question = {"text": "the dog _____ at night", "choices": ["moos", "barks", "purrs"]}
    answer, text = loaded.predict([question, "the cow moos all"])
    assert (answer["answer"], text["continuation"]) == ("barks", "day long")
    assert not loaded.model.output[loaded.model.words :].any()


def test_a_text_longer_than_the_context_is_scored_in_pieces_and_continued(tmp_path, capsys):
    write_lines(tmp_path / "cycle.txt", [" ".join("abcdefg" * 100)])
    train(transformer(tmp_path, window=6, generate=15), tmp_path / "run", {"sources.a.train": f"{tmp_path}/cycle.txt"})
    loaded = rayjobs.load(tmp_path / "run", checkpoint="last")
    text = " ".join("abcdefgabcd")
    (result,) = loaded.predict([text])
    assert result["continuation"] == " ".join("efgabcdefgabcde")
    assert "1 cut, scored in pieces of at most 6 tokens" in capsys.readouterr().err
    files = {"sources.a.valid": write_lines(tmp_path / "one.txt", [text])}
    scores = rayjobs.load(tmp_path / "run", files, checkpoint="last").evaluate()
    assert (result["tokens"], result["perplexity"]) == (12, pytest.approx(scores["perplexity"], rel=1e-5))


@pytest.mark.parametrize("specials", [None, [], ["<|endoftext|>"], ["[CLS]", "[SEP]"]])
@torch.no_grad()
def test_transformers_loads_the_export(tmp_path, transformers, specials):
    given = None if specials is None else write_tokenizer(tmp_path, specials)
    task = {"tokenizer": str(tmp_path / "tokenizer.json")} if given else {"vocab": {"lower": True}}
    config = transformer(tmp_path, 30, window=40, generate=6, feed_forward=24, **task)
    write_lines(tmp_path / "train.txt", SENTENCES * 8 + ["ΟΔΟΣ"])
    with torch.enable_grad():
        train(config, tmp_path / "run")
    loaded, folder = rayjobs.load(tmp_path / "run"), tmp_path / "export"
    loaded.export(folder)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(folder), loaded.model
    assert not any(report.values())
    texts = ["the cow moos all", *ODD_TEXTS]
    for text, result in zip(texts, loaded.predict(texts), strict=True):
        stream, lengths = loaded.task.codec.stream([text])
        inputs = tokenizer(text, return_tensors="pt")
        assert inputs.input_ids[0].tolist() == stream[:-1].tolist()
        logits = ours(packed_batch(stream, np.array([1]), lengths, rectangle=False)) @ ours.output[: ours.words].T
        torch.testing.assert_close(logits, theirs(**inputs).logits[0], rtol=1e-4, atol=1e-5)
        assert result["log_probability"] == pytest.approx(-their_loss(theirs, stream), rel=1e-5)
        more = theirs.generate(**inputs, max_new_tokens=6)[0, len(stream) - 1 :]
        assert result["continuation"] == tokenizer.decode(more, skip_special_tokens=True)
    if given:
        assert tokenizer(texts[0]).input_ids[1:] == given.encode(texts[0], add_special_tokens=False).ids
    assert rayjobs.load(folder).predict(texts) == loaded.predict(texts)


def test_a_run_starts_from_a_gpt2_that_the_settings_describe(tmp_path, transformers):
    folder = tmp_path / "gpt2"
    tokenizer = write_tokenizer(folder, ["<|endoftext|>"])
    torch.manual_seed(0)
    sizes = {"n_positions": 100, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    described = transformers.GPT2Config(vocab_size=tokenizer.get_vocab_size(), **sizes)
    theirs = transformers.GPT2LMHeadModel(described).eval()
    theirs.save_pretrained(folder)
    config = transformer(tmp_path, 0, window=80, pretrained=str(folder))
    ids = tokenizer.encode("<|endoftext|>".join(["", *SENTENCES, ""])).ids
    expected = math.exp(their_loss(theirs, ids) / (len(ids) - 1))
    assert train(config, tmp_path / "run")["best"]["value"] == pytest.approx(expected, rel=1e-5)

    write_tokenizer(tmp_path / "other", [])
    for changes, remedy in [
        ({"task.heads": 4, "task.layers": 1}, "task.layers=2 task.heads=2"),
        ({"task.window": 101}, "task.window=100"),
        ({"task.tokenizer": str(tmp_path / "other")}, "task.tokenizer=null"),
    ]:
        with pytest.raises(UserError, match=f"set {remedy}"):
            train(config, tmp_path / "refused", changes)
    folder.rename(tmp_path / "gone")
    assert rayjobs.load(tmp_path / "run").evaluate()["perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("task", [{}, {"window": 0, "checkpoint": True}])
def test_on_a_gpu_it_trains_resumes_and_predicts_and_its_loss_never_waits(tmp_path, monkeypatch, task):
    config = transformer(tmp_path, 30, width=64, dropout=0.1, generate=3, **task)
    train(config, tmp_path / "whole")
    with monkeypatch.context() as patched, pytest.raises(Stopped):
        stopping_at(patched, (5,))
        train(config, tmp_path / "parts")
    train(config, tmp_path / "parts")
    whole, parts = history(tmp_path / "whole"), history(tmp_path / "parts")
    assert parts[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=0.05, abs=0.05)
    assert parts[-1]["loss"] < parts[0]["loss"] / 2
    loaded = rayjobs.load(tmp_path / "parts")
    assert loaded.model.output.is_cuda
    assert "continuation" in loaded.predict(["the cow"])[0]

    lane = Lane(loaded.config.main, "train", None)
    records = Records.of(loaded.task.encode(Block(lane.source, "train", [{"text": each} for each in SENTENCES])))
    batch = to_device(loaded.task.collate(records, lane), loaded.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            loss = loaded.task.loss(loaded.model.train(), batch, lane)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
