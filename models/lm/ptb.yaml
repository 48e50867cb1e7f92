# Penn Treebank, in minutes on two cores:  rayjobs train models/lm/ptb.yaml root=DATA
task:
  type: lm
  width: 256
  layers: 1
  dropout: 0.15
  window: 256        # long records give validation its context; training cuts them with the length knob
  sampled: 768
sources:
  ptb: {train: ptb/ptb.train.txt, valid: ptb/ptb.valid.txt, test: ptb/ptb.test.txt}
batch: {size: 1024, unit: tokens, eval_size: 8192}
curriculum: {length: 32}
optimizer: {type: adamw, lr: 6e-3, betas: [0.9, 0.98], weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.03}
train: {epochs: 3, eval_every: 908, log_every: 50}
