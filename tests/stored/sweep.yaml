extends: train.yaml
train: {steps: 8, log_every: 4, trace: false}
search:
  trials: 2
  concurrency: 1
  space:
    optimizer.lr: {loguniform: [0.01, 0.5]}
