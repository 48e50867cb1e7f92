extends: train.yaml
search:
  trials: 16
  space:
    optimizer.lr: {loguniform: [1e-3, 1e-1]}
    curriculum.length.amplitude: {choice: [8, 16, 32, 64]}
    sources.docstrings.ratio: {uniform: [0, 1]}
