# Ranked by perplexity: each trial has its own discriminator, so rewards do not compare.
extends: train.yaml
train: {metric: perplexity}
search:
  trials: 8
  scheduler: asha
  space:
    optimizer.lr: {loguniform: [3e-3, 3e-2]}
    task.dropout: {uniform: [0, 0.3]}
    task.adversarial.teacher_forcing: {choice: [0.3, 1]}
