# Masked reconstruction, which needs no labels. train.yaml extends this file, so both use one split and one encoder.
root: recordings
task:
  type: limu
  mode: pretrain
  window: 40                 # two seconds at 20 Hz; the 50 Hz recordings are resampled
  encoder: {width: 32, hidden: 64, layers: 2}
  local_heads: 2
  split: {by: subject, valid: 0.2, test: 0.2}
sources:
  people:
    train: "*.csv"
    columns: {label: activity, subject: person}
batch: {size: 32}
optimizer: {type: adam, lr: 3e-3, clip: 1.0}
schedule: {type: linear, warmup: 0.05}
train: {steps: 400, eval_every: 100}
