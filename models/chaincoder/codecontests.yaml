# A small model on real problems, under the original's difficulty schedule. It needs no download.
task:
  type: chaincoder
  width: 64
  sample_layers: 1
  encoder_layers: 1
  decoder_layers: 2
  positions: 2048
  vocab_size: 1000
  description: {type: words, max_tokens: 256, vocab: {min_count: 3, lower: true}}
  limits: {seconds: 2}
sources:
  problems: {train: codecontests/problems.jsonl.gz, holdout: 10}   # a record is a problem, with all its programs
batch: {size: 4}
curriculum:
  io: {shape: triangle, amplitude: 32, period: 7.4, unit: epochs}
  code: {shape: triangle, amplitude: 8, period: 18.7, unit: epochs}
optimizer: {type: adam, lr: 4e-3, clip: 0.5}
schedule: {type: inverse_sqrt, warmup: 60}
train: {epochs: 30, eval_every: 60, save_every: 60, log_every: 1, trace: true}
