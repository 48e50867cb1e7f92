# How much of each auxiliary task helps the questions? Every trial gets the same number of steps.
extends: train.yaml
search:
  trials: 8
  scheduler: asha
  space:
    sources.text.ratio: {uniform: [0, 1]}
    sources.pairs.ratio: {uniform: [0, 1]}
    optimizer.lr: {loguniform: [5e-4, 5e-3]}
