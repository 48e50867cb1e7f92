import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from rayjobs.errors import UserError
from rayjobs.models.limu.network import Classifier, Embeddings, Encoder, Recognizer, Reconstructor
from rayjobs.models.limu.published import load_published
from rayjobs.models.limu.settings import ClassifierSettings, EncoderSettings


def size(module):
    return sum(weight.numel() for weight in module.parameters())


def original_weights():
    torch.manual_seed(0)
    linears = {"embed.lin": (72, 6), "proj": (72, 72), "pwff.fc1": (144, 72), "pwff.fc2": (72, 144)}
    linears |= {f"attn.proj_{letter}": (72, 72) for letter in "qkv"}
    linears = {f"transformer.{name}": shape for name, shape in linears.items()}
    weights = {"transformer.embed.pos_embed.weight": torch.randn(120, 72)}
    for name, shape in (linears | {"fc": (72, 72), "linear": (72, 72), "decoder": (6, 72)}).items():
        weights |= {f"{name}.weight": torch.randn(shape) / 6, f"{name}.bias": torch.randn(shape[0]) / 6}
    for name in ("transformer.embed.norm", "transformer.norm1", "transformer.norm2", "norm"):
        weights |= {f"{name}.gamma": torch.rand(72) + 0.5, f"{name}.beta": torch.randn(72) / 6}
    return weights


def by_the_formulas(w, x):
    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        return (x - x.mean(-1, True)) / x.std(-1, correction=0, keepdim=True) * w[f"{name}.gamma"] + w[f"{name}.beta"]

    t = "transformer."
    h = norm(t + "embed.norm", norm(t + "embed.norm", linear(t + "embed.lin", x)) + w[t + "embed.pos_embed.weight"])
    for _ in range(4):
        heads = zip(*(linear(f"{t}attn.proj_{letter}", h).split(18, -1) for letter in "qkv"), strict=True)
        a = torch.cat([(q @ k.mT / 18**0.5).softmax(-1) @ v for q, k, v in heads], -1)
        u = norm(t + "norm1", a + linear(t + "proj", a))
        h = norm(t + "norm2", u + linear(t + "pwff.fc2", F.gelu(linear(t + "pwff.fc1", u))))
    return linear("decoder", norm("norm", F.gelu(linear("linear", h))))


def test_parameter_counts_are_the_originals():
    model = Reconstructor(6, 120, EncoderSettings())
    assert (size(model.encoder), size(model), size(Classifier(72, 6, ClassifierSettings()))) == (51_552, 57_390, 9_186)


def test_reconstruction_follows_the_formulas(tmp_path):
    save_file(weights := original_weights(), tmp_path / "w")
    model = Reconstructor(6, 120, EncoderSettings())
    assert load_published(model, [str(tmp_path / "w")]) == {"encoder", "head"}
    x, steps = torch.randn(2, 120, 6), torch.tensor([[0, 5, 119], [7, 8, 9]])
    expected = by_the_formulas(weights, x)[torch.arange(2)[:, None], steps]
    torch.testing.assert_close(model(x, steps), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("transformer.proj.bias"), "Missing.*mix.bias"),
        (lambda w: w.update({"stray.weight": torch.zeros(1)}), "'stray.weight'"),
        (lambda w: w.update({"transformer.embed.lin.weight": torch.zeros(72, 9)}), "size mismatch for embed.weight"),
        (lambda w: w.update({"lin0.bias": torch.zeros(6)}), "hold the classifier"),
    ],
)
def test_unmatched_tensors_are_reported(tmp_path, change, message):
    change(weights := original_weights())
    save_file(weights, tmp_path / "w")
    with pytest.raises(UserError, match=message):
        load_published(Reconstructor(6, 120, EncoderSettings()), [str(tmp_path / "w")])


def test_local_heads_start_at_their_own_step_and_the_others_see_everything():
    torch.manual_seed(0)
    encoder = Encoder(6, 120, EncoderSettings())
    encoder.localize(2)
    h = encoder.embed_norm(encoder.embed_norm(encoder.embed(torch.randn(120, 6))) + encoder.positions.weight)
    heads = zip(encoder.query(h).split(18, 1), encoder.key(h).split(18, 1), strict=True)
    own = [(q @ k.T / 18**0.5).softmax(1).diag().mean().item() for q, k in heads]
    assert min(own[:2]) > 0.25
    assert max(own[2:]) < 0.02


def test_embeddings_are_computed_once_and_alike_whatever_batch_asks_first():
    encoder, windows, calls = Encoder(6, 120, EncoderSettings()), torch.randn(5, 120, 6), []
    alone = Embeddings().of(encoder, windows[3:4], [3], [20], 20)
    encoder.register_forward_hook(lambda *_: calls.append(1))
    embeddings = Embeddings()
    with torch.autocast("cpu"):
        together = embeddings.of(encoder, windows, range(5), [20] * 5, 20)
    later = embeddings.of(encoder, windows, range(5), [100] * 5, 20)
    assert len(calls) == 5
    assert torch.equal(together[3], alone[0])
    torch.testing.assert_close(later, encoder(windows)[:, 100:])


def test_embeddings_follow_newly_loaded_weights():
    encoder, other = Encoder(6, 20, EncoderSettings()), Encoder(6, 20, EncoderSettings())
    windows, embeddings = torch.randn(1, 20, 6), Embeddings()
    embeddings.of(encoder, windows, [0], [0], 20)
    encoder.load_state_dict(other.state_dict())
    torch.testing.assert_close(embeddings.of(encoder, windows, [0], [0], 20), other(windows))


def test_the_joint_model_trains_under_autocast():
    model = Recognizer(Encoder(6, 20, EncoderSettings()), Classifier(72, 3, ClassifierSettings()))
    with torch.autocast("cpu"):
        logits = model(torch.randn(4, 20, 6))
    logits.float().square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
