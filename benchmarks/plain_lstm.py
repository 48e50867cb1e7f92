"""The baseline language model, in plain PyTorch."""

from typing import Any

from torch import Tensor, nn

WIDTH, DROPOUT, WINDOW = 200, 0.2, 35


class PlainModel(nn.Module):
    def __init__(self, words: int, width: int = WIDTH, layers: int = 2, dropout: float = DROPOUT) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, layers, dropout=dropout if layers > 1 else 0)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, words)
        self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """[time, rows] ids to [time * rows, words] logits, and the state to go on from."""
        hidden, state = self.lstm(self.dropout(self.embedding(inputs)), state)
        return self.output(self.dropout(hidden)).flatten(0, 1), state
