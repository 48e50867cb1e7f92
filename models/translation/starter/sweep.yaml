extends: train.yaml
search:
  trials: 8
  scheduler: asha
  space:
    optimizer.lr: {loguniform: [1e-3, 3e-2]}
    task.dropout: {uniform: [0, 0.2]}
    task.width: {choice: [32, 48, 64]}
