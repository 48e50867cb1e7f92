# The likelihood phase alone, ranked by validation perplexity.
extends: dailydialog.yaml
task:
  discriminator: {share: 0}
  adversarial: {share: 0}
train: {steps: 2000, eval_every: 250}
search:
  trials: 16
  scheduler: asha
  space:
    optimizer.lr: {loguniform: [2e-3, 2e-2]}
    task.dropout: {uniform: [0, 0.3]}
    task.width: {choice: [128, 192, 256]}
