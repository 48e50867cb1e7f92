# The learning test. Write the problems first:  python -m rayjobs.models.chaincoder.generate DATA/generated
task:
  type: chaincoder
  width: 64
  heads: 4
  sample_layers: 1
  encoder_layers: 2
  decoder_layers: 3
  positions: 256
  max_example_pairs: 64
  max_program_pairs: 62
  programs: 2
  description: {type: words, max_tokens: 64}
  limits: {seconds: 2}
sources:
  problems: {train: generated/train.jsonl, valid: generated/valid.jsonl, test: generated/test.jsonl}
batch: {size: 16, eval_size: 48}
curriculum:
  io: {shape: triangle, amplitude: 9, period: 7.4}      # 1, 4 or 8 examples
  code: {shape: triangle, amplitude: 4, period: 18.7}   # 1, 2 or 3 programs
optimizer: {type: adamw, lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.01, clip: 0.5}
schedule: {type: linear, warmup: 150}
train: {steps: 1500, eval_every: 500, save_every: 500, log_every: 50}
