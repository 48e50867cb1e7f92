"""The usual Penn Treebank loop, run until it reaches a validation perplexity or ends an epoch past a deadline.

python -m benchmarks.plain_ptb FOLDER TARGET SECONDS
"""

import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.plain_lstm import WINDOW, PlainModel

CHECKS_PER_EPOCH, NEAR = 4, 1.08
"""It validates after each epoch, and more often once it is this near to the target."""


def losses(model: PlainModel, text: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Each window's mean loss and its targets. `text` is [time, rows], and the state runs on."""
    state = None
    for start in range(0, len(text) - 1, WINDOW):
        window = text[start : start + WINDOW + 1]
        logits, state = model(window[:-1], state and tuple(each.detach() for each in state))
        yield nn.functional.cross_entropy(logits, window[1:].flatten()), len(logits)


@torch.no_grad()
def perplexity(model: PlainModel, text: Tensor) -> float:
    found = [(loss.item() * count, count) for loss, count in losses(model.eval(), text)]
    model.train()
    return math.exp(sum(total for total, _ in found) / sum(count for _, count in found))


def main(folder: Path, target: float, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    ids: dict[str, int] = {}
    texts = [(folder / f"ptb.{split}.txt").read_text().replace("\n", " <eos> ").split() for split in ("train", "valid")]
    numbered = [torch.tensor([ids.setdefault(word, len(ids)) for word in text]) for text in texts]
    train, valid = (each[: len(each) // 20 * 20].view(20, -1).T.contiguous() for each in numbered)
    torch.manual_seed(0)
    model = PlainModel(len(ids))
    nn.init.zeros_(model.output.bias)
    optimizer, best, steps = torch.optim.SGD(model.parameters(), 20), math.inf, math.ceil((len(train) - 1) / WINDOW)
    while time.monotonic() < deadline:
        for step, (loss, _) in enumerate(losses(model, train), 1):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            if step == steps or (best < NEAR * target and step % (steps // CHECKS_PER_EPOCH + 1) == 0):
                print(score := perplexity(model, valid), flush=True)
                if score <= target:
                    return
        if score >= best:
            optimizer.param_groups[0]["lr"] /= 4
        best = min(best, score)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
