task: {type: lm, width: 4, layers: 1, dropout: 0, vocab: {min_count: 1}}
sources:
  town: {train: train.txt, valid: valid.txt}
batch: {size: 4, unit: examples, lanes: 2}
curriculum:
  length: {shape: triangle, amplitude: 8, period: 6}
optimizer: {type: adamw, lr: 0.2, clip: 1}
schedule: {type: cosine, warmup: 2}
train: {steps: 10, eval_every: 4, log_every: 1, keep: 1, ema: 0.5, trace: true}
resources: {cpus: 1, gpus: 0}
