# A small LSTM on Python's language reference, mixed with the standard library's docstrings.
root: corpora
task:
  type: lm
  width: 64
  layers: 1
  dropout: 0.1
  vocab: {size: 2000, min_count: 2}
sources:                     # the first is the main one: its validation perplexity is the score
  reference: {train: reference.train.txt, valid: reference.valid.txt, test: reference.test.txt}
  docstrings: {train: docstrings.txt, ratio: 0.5}
batch: {size: 512, unit: tokens}
curriculum:                  # sentences are cut into pieces whose length swings between 4 and the amplitude
  length: {shape: triangle, amplitude: 32, period: 50}
optimizer: {type: adamw, lr: 5e-3, clip: 1.0}
schedule: {type: cosine, warmup: 0.05}
train: {steps: 450, eval_every: 50}
