seed: 0
root: ..
cache: ../.rayjobs
task:
  type: lm
  architecture: recurrent
  cell: lstm
  width: 4
  layers: 1
  heads: 4
  feed_forward: null
  positions: null
  checkpoint: false
  pretrained: null
  embedding: null
  projection: null
  tied: true
  bias: null
  bidirectional: false
  shared_embedding: true
  dropout: 0.0
  input_dropout: null
  attention_dropout: 0.0
  init_range: null
  sampled: 0
  window: 0
  min_length: 1
  max_length: 1024
  vocab: {size: 50000, min_count: 1, lower: false, words: null}
  tokenizer: null
  generate: 0
sources:
  town:
    train: train.txt
    valid: valid.txt
    test: null
    ratio: 1.0
    holdout: null
    limit: null
    skip_malformed: false
    batch: {size: null, unit: null, sort: null, eval_size: null}
    format: null
    columns: {}
    names: null
batch: {size: 4, unit: examples, lanes: 2, sort: null, eval_size: null}
data: {memory_mb: 512.0, block_kb: 256.0}
curriculum:
  length: {unit: steps, shape: triangle, amplitude: 8.0, period: 6.0, low: 0.0}
optimizer:
  type: adamw
  lr: 0.2
  clip: 1.0
  weight_decay: null
  decay: all
  betas: null
  eps: null
  momentum: null
  nesterov: null
  options: {}
  each: {}
schedule: {type: cosine, warmup: 2.0, floor: 0.0, from_start: false, width: null, after: null, every: null, factor: 0.5, unit: steps}
train: {steps: 8, epochs: null, eval_every: 4, save_every: 10m, log_every: 4, keep: 1, patience: null, metric: null, mode: null,
  ema: 0.5, precision: auto, compile: false, trace: false}
init_from: {run: null, part: null}
resources: {workers: 1, cpus: 1, gpus: 0.0, accelerator_type: null, restarts: 10, wait: 30m}
tracking:
  mlflow: null
  wandb: null
  callbacks: []
changes: []
search:
  space:
    optimizer.lr:
      loguniform: [0.01, 0.5]
  trials: 2
  algorithm: gp
  scheduler: asha
  reduction: 2
  grace: null
  concurrency: 1
  metric: null
  mode: null
  time: null
  target: null
