"""Against `transformers`, on tiny random checkpoints that need no download."""

import shutil

import numpy as np
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, processors

from rayjobs.errors import UserError

transformers = pytest.importorskip("transformers")

AUTO = {"qa": "QuestionAnswering", "mlm": "MaskedLM", "match": "SequenceClassification"}
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
SHAPES = {
    "bert": {"intermediate_size": 24},
    "distilbert": {"hidden_dim": 24},
    "roberta": {"intermediate_size": 24, "type_vocab_size": 1, "max_position_embeddings": 514},
    "electra": {"intermediate_size": 24, "embedding_size": 8},
}


def checkpoint(folder, demo, kind, head):
    if kind == "roberta":
        bytes_ = ByteLevelBPETokenizer()
        bytes_.train([str(demo["mlm"])], 300, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<mask>"])
        bytes_.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        markers = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytes_._tokenizer, **markers)
    else:
        words = sorted(set(demo["match"].read_text().lower().replace(".", " . ").split()))
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(vocabulary)})
    labels = {"id2label": {0: "0", 1: "1"}, "label2id": {"0": 0, "1": 1}}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **SHAPE, **SHAPES[kind], **labels)
    torch.manual_seed(1)
    model = getattr(transformers, f"AutoModelFor{AUTO[head]}").from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 1:  # biases and norms start all alike, which would hide a mix-up
            torch.nn.init.normal_(weight, float("weight" in name), 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def assert_same_logits(run, ours, head, theirs, tokenizer):
    """Both sides start from text, so the markers, segments and padding are compared too."""
    rows = run.block("match").rows[:5]
    inputs = tokenizer([row["text"] for row in rows], [row["pair"] for row in rows], padding=True, return_tensors="pt")
    if theirs.config.model_type == "distilbert":
        inputs.pop("token_type_ids", None)
    result, real = theirs(**inputs), inputs["attention_mask"].bool()
    tokens = run.task.collate(run.records("match").take(np.arange(5)), run.lane("match"))["tokens"]
    assert torch.equal(tokens.ids, inputs["input_ids"][real])
    if head == "qa":
        found, expected = ours(tokens, head)[real], torch.stack([result.start_logits, result.end_logits], 2)[real]
    elif head == "mlm":
        selected = torch.arange(1, len(tokens.ids), 3)
        found, expected = ours(tokens, head, selected), result.logits[real][selected]
        loss = torch.nn.functional.cross_entropy(expected, tokens.ids[selected], reduction="sum")
        torch.testing.assert_close(ours.masked_loss(tokens, head, selected, tokens.ids[selected]), loss)
    else:
        found, expected = ours(tokens, head), result.logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_exported(run, model, folder):
    run.task.export(model, folder)
    for head, task in AUTO.items():
        place = folder if head == "qa" else folder / "heads" / head
        theirs, report = getattr(transformers, f"AutoModelFor{task}").from_pretrained(place, output_loading_info=True)
        assert not any(report.values())
        assert_same_logits(run, model, head, theirs, transformers.AutoTokenizer.from_pretrained(place))


@pytest.mark.parametrize("head", AUTO)
@pytest.mark.parametrize("kind", SHAPES)
def test_a_checkpoint_and_its_own_head_give_the_library_s_logits(bench, demo, tmp_path, kind, head):
    theirs, tokenizer = checkpoint(tmp_path, demo, kind, head)
    run = bench(demo, backbone=str(tmp_path))
    assert_same_logits(run, run.model(), head, theirs, tokenizer)


@pytest.mark.parametrize("kind", SHAPES)
def test_a_trained_model_is_rebuilt_and_exported_without_its_checkpoint(bench, demo, tmp_path, kind):
    checkpoint(tmp_path / "start", demo, kind, "mlm")
    run = bench(demo, backbone=str(tmp_path / "start"))
    model = run.model()
    shutil.rmtree(tmp_path / "start")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for head in AUTO:
        run.task.loss(model, run.task.collate(run.records(head), run.lane(head)), run.lane(head)).backward()
    optimizer.step()
    rebuilt = run.task.build_model().eval()
    rebuilt.load_state_dict(model.state_dict())
    assert not any("embeddings.word" in name for name in rebuilt.heads.state_dict())
    assert_exported(run, rebuilt, tmp_path / "out")


def test_a_model_from_scratch_exports_as_bert(bench, demo, tmp_path):
    run = bench(demo)
    model = run.model()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    assert_exported(run, model, tmp_path)


def test_a_classifier_for_other_classes_is_not_loaded(bench, demo, tmp_path):
    theirs, _ = checkpoint(tmp_path, demo, "bert", "match")
    model = bench(demo, backbone=str(tmp_path), heads={"match": {"type": "match", "classes": [1, 0]}}).model()
    assert torch.equal(model.backbone.pooler.weight, theirs.bert.pooler.dense.weight)
    assert model.heads["match"][1].weight.abs().max() <= 0.04


def test_a_backbone_that_cannot_serve_is_refused(bench, demo, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "decoder")
    transformers.BertConfig().save_pretrained(tmp_path / "bare")
    checkpoint(tmp_path / "good", demo, "bert", "qa")
    for name, message in [("decoder", "not an encoder"), ("bare", "no tokenizer.json"), ("good", "backbone's 512")]:
        with pytest.raises(UserError, match=message):
            bench(demo, backbone=str(tmp_path / name), max_length=600).model()
