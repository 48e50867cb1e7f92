# The sizes, optimiser and 100,000 likelihood steps of openGANs, for a GPU. The task's defaults are its model.
# The two later phases are ours, with the alternation of Li et al. (2017). This recipe has not been run to its end.
extends: dailydialog.yaml
task:
  vocab: {size: 50000, lower: false}
  embedding_width: 500
  width: 500
  dropout: 0.3
  temperature: 1
  likelihood: {share: 10}
  discriminator: {share: 2, lr_scale: 0.1}
  adversarial: {share: 3, lr_scale: 0.01, discriminator_steps: 5, teacher_forcing: 1}
batch: {size: 64, eval_size: 32}
optimizer: {type: sgd, lr: 1.0, clip: 5}
schedule: {type: step, after: 50000, every: 10000, factor: 0.5, warmup: 0, floor: 0}
train: {steps: 150000, eval_every: 10000, save_every: 5000}
