"""The baseline language model, in plain PyTorch."""

from torch import Tensor, nn

WIDTH, DROPOUT, WINDOW = 200, 0.2, 35


class PlainModel(nn.Module):
    def __init__(self, words: int, width: int = WIDTH) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, 2, dropout=DROPOUT)
        self.dropout = nn.Dropout(DROPOUT)
        self.output = nn.Linear(width, words)
        self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.dropout(self.lstm(self.dropout(self.embedding(inputs)))[0]))
