# Small talk from templates, through all three phases. For your own pairs, change the paths and grow the model.
task:
  type: dialogue
  max_length: 16
  embedding_width: 32
  width: 48
  dropout: 0.1
  init: xavier
  likelihood: {share: 4}
  discriminator: {share: 1, lr_scale: 0.3}
  adversarial: {share: 1, lr_scale: 0.1, discriminator_steps: 1}
sources:
  demo:
    train: {src: corpus/train.src, tgt: corpus/train.tgt}
    valid: {src: corpus/valid.src, tgt: corpus/valid.tgt}
    test: {src: corpus/test.src, tgt: corpus/test.tgt}
batch: {size: 32, eval_size: 100}
optimizer: {type: adam, lr: 2e-2, clip: 5}
schedule: {type: linear, warmup: 0.05, floor: 0.1}
train: {steps: 450, eval_every: 75, save_every: 75, log_every: 25}
