# GPT-2 small (124M parameters) on 10 billion tokens:  rayjobs train models/lm/gpt2-small.yaml root=DATA
# DATA/train and DATA/valid hold documents: JSON Lines or Parquet with a `text` column, or text with one a line.
task:
  type: lm
  architecture: transformer
  width: 768
  layers: 12
  heads: 12
  dropout: 0
  window: 1024
  tokenizer: openai-community/gpt2
sources:
  text: {train: train, valid: valid}
# A step is 512 windows, or 524,288 tokens, on 1 to 8 GPUs. A smaller GPU needs more lanes, and so smaller ones.
batch: {size: 512, unit: examples, lanes: 16}
optimizer: {type: adamw, lr: 6e-4, betas: [0.9, 0.95], weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: cosine, warmup: 700, floor: 0.1}
train: {steps: 19000, eval_every: 500, compile: true}
resources: {workers: [1, 8], gpus: 1}
