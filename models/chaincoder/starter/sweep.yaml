extends: train.yaml
search:
  trials: 8
  scheduler: asha
  space:
    optimizer.lr: {loguniform: [1e-3, 1e-2]}
    curriculum.io.amplitude: {uniform: [5, 16]}
    curriculum.code.amplitude: {uniform: [2.5, 6]}
