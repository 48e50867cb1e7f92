root: data
task:
  type: chaincoder
  width: 48
  sample_layers: 1
  encoder_layers: 1
  decoder_layers: 2
  dropout: 0.05
  positions: 192
  max_example_pairs: 64
  max_program_pairs: 46
  description: {type: words, max_tokens: 64}
  sampling: {k: 8, n: 1}      # `rayjobs eval` reports n@k, if bubblewrap is installed
  limits: {seconds: 2}
sources:
  problems: {train: train.jsonl, valid: valid.jsonl, test: test.jsonl}
batch: {size: 8}
curriculum:                   # per step; add `unit: epochs` to turn a knob between passes
  io: {shape: triangle, amplitude: 12, period: 7.4}     # examples that the encoder sees: 1, 4 or 8
  code: {shape: triangle, amplitude: 4, period: 18.7}   # target programs per problem: 1, 2 or 3
optimizer: {type: adamw, lr: 6e-3, betas: [0.9, 0.98], clip: 0.5}
schedule: {type: linear, warmup: 0.1}
train: {steps: 300, eval_every: 50, save_every: 50, log_every: 10}
