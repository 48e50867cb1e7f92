"""GPT-2 as a competent engineer would write it in plain PyTorch, with its parameters named as in `transformers`."""

from torch import Tensor, nn
from torch.nn import functional

from rayjobs.models.lm.gpt2 import their_weights
from rayjobs.models.lm.transformer import Transformer


class PlainBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn["c_attn"](self.ln_1(x)).chunk(3, 2)
        queries, keys, values = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class PlainGPT(nn.Module):
    """A copy of one of our models. It has our table's size, so that it too suits tensor cores."""

    def __init__(self, ours: Transformer) -> None:
        super().__init__()
        shape = ours.decoder.shape
        self.wte, self.wpe = nn.Embedding(*ours.output.shape), nn.Embedding(*ours.positions.weight.shape)
        self.h = nn.Sequential(*(PlainBlock(shape.width, shape.heads) for _ in range(shape.layers)))
        self.ln_f = nn.LayerNorm(shape.width)
        weights = {
            name.removeprefix("transformer."): weight.t() if ".h." in name else weight
            for name, weight in their_weights(ours).items()
        }
        self.to(ours.output.device).load_state_dict(weights | {"wte.weight": ours.output})

    def forward(self, ids: Tensor, *, last_only: bool = False) -> Tensor:
        """The logits after each of [rows, length] ids, or after each row's last."""
        states = self.h(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        return functional.linear(self.ln_f(states[:, -1] if last_only else states), self.wte.weight)
