"""The baseline language model, in plain PyTorch."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTH, DROPOUT, WINDOW = 200, 0.2, 35


class PlainModel(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, dropout=DROPOUT)
        self.dropout = nn.Dropout(DROPOUT)
        self.output = nn.Linear(WIDTH, words)
        self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.dropout(self.lstm(self.dropout(self.embedding(inputs)))[0]))


@cache
def read_windows(folder: Path) -> tuple[int, Tensor, Tensor]:
    """The vocabulary's size, and the training and validation text as [windows, WINDOW + 1]."""
    ids = {"<eos>": 0}
    texts = [(folder / name).read_text().replace("\n", " <eos> ").split() for name in ("train.txt", "valid.txt")]
    train, valid = (torch.tensor([0, *(ids.setdefault(word, len(ids)) for word in text)]) for text in texts)
    return len(ids), train.unfold(0, WINDOW + 1, WINDOW), valid.unfold(0, WINDOW + 1, WINDOW)
