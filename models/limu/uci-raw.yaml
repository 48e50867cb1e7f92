# R-GRU, the paper's baseline without an encoder:  rayjobs train models/limu/uci-raw.yaml root=DATA
extends: uci-classify.yaml
task:
  mode: raw
  classifier: {dropout: 0, input_dropout: 0, standardize: false}
optimizer: {lr: 1e-3}
train: {steps: 700, eval_every: 20}
