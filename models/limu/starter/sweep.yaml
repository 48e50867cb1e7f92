extends: train.yaml
search:
  trials: 8
  space:
    optimizer.lr: {loguniform: [1e-3, 3e-2]}
    task.classifier.dropout: {uniform: [0, 0.5]}
