# A small Transformer on Penn Treebank, in minutes on a CPU:  rayjobs train models/lm/ptb-transformer.yaml root=DATA
task:
  type: lm
  architecture: transformer
  width: 128
  layers: 2
  heads: 4
  dropout: 0.05
  window: 64
  sampled: 768
sources:
  ptb: {train: ptb/ptb.train.txt, valid: ptb/ptb.valid.txt, test: ptb/ptb.test.txt}
batch: {size: 1024, unit: tokens, eval_size: 8192}
optimizer: {type: adamw, lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.05}
train: {epochs: 4, eval_every: 908, log_every: 50}
