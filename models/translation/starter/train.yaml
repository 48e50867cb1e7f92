# A small Transformer learns an invented language. For your own corpus, change the paths and grow the model.
task:
  type: translation
  subwords: {size: 400}
  width: 48
  heads: 4
  encoder_layers: 1
  decoder_layers: 1
  dropout: 0.05
  max_length: 40
sources:
  demo:
    train: {src: corpus/train.src, tgt: corpus/train.tgt}
    valid: {src: corpus/valid.src, tgt: corpus/valid.tgt}
    test: {src: corpus/test.src, tgt: corpus/test.tgt}
batch: {size: 400, unit: tokens}
optimizer: {type: adamw, lr: 1e-2, betas: [0.9, 0.98], clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {steps: 200, eval_every: 50, save_every: 50, log_every: 10}
