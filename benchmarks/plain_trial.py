"""One trial of a hand-written sweep: a tied LSTM in a plain PyTorch loop, with the maths of our `lm`."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.plain_lstm import WINDOW, PlainModel

ROWS = 20


@cache
def corpus(folder: str) -> tuple[Tensor, Tensor, Tensor]:
    """How often each word is used, and the training and validation text as ids."""
    texts = [Path(folder, name).read_text().replace("\n", " <eos> ").split() for name in ("train.txt", "valid.txt")]
    ids = {word: index for index, word in enumerate(dict.fromkeys(["<eos>", "<unk>", *texts[0]]))}
    train, valid = (torch.tensor([0, *(ids.get(word, 1) for word in text)]) for text in texts)
    return train.bincount(minlength=len(ids)) + 1, train, valid


def trial(values: dict[str, Any]) -> Iterator[float]:
    """Yields each evaluation's perplexity, and saves the best. `values` are our config's, by dotted key."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    uses, *texts = corpus(values["root"])
    train, valid = (text.unfold(0, WINDOW + 1, WINDOW) for text in texts)
    torch.manual_seed(values["seed"])
    model = PlainModel(len(uses), values["task.width"], values["task.layers"], values["task.dropout"])
    model.output.bias.data = (uses / uses.sum()).log()
    shared = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, values["optimizer.lr"], weight_decay=values["optimizer.weight_decay"])
    steps, best = values["train.steps"], float("inf")
    warmup = values["schedule.warmup"] * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / warmup if done + 1 < warmup else min((steps - done) / (steps - warmup), 1)
    )
    order = torch.cat([torch.randperm(len(train)) for _ in range(steps * ROWS // len(train) + 1)])
    for step, rows in enumerate(order.split(ROWS)[:steps], 1):
        batch = train[rows[rank::size]].T
        optimizer.zero_grad()
        cross_entropy(shared(batch[:-1])[0], batch[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), values["optimizer.clip"])
        optimizer.step()
        schedule.step()
        if step % values["train.eval_every"] == 0:
            model.eval()
            with torch.no_grad():
                parts = valid[rank::size].T.split(ROWS, 1)
                total = sum(cross_entropy(model(part[:-1])[0], part[1:].flatten(), reduction="sum") for part in parts)
            model.train()
            if size > 1:
                dist.all_reduce(total)
            score = torch.exp(total / (len(valid) * WINDOW)).nan_to_num(1e9, 1e9).item()
            if score < best and rank == 0:
                best = score
                torch.save(model.state_dict(), f"{values['root']}/best-{values['optimizer.lr']}.pt")
            yield score
