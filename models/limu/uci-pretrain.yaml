# UCI HAR with the paper's split, in minutes:  rayjobs train models/limu/uci-pretrain.yaml root=DATA --out ENCODER
task:
  type: limu
  mode: pretrain
  split: {by: window}
  local_heads: 2
  mask: {ratio: 0.3}
sources:
  uci:
    train: {data: uci-har/data_20_120.npy, labels: uci-har/label_20_120.npy}
    label_columns: [activity, user]
    columns: {label: activity, subject: user}
    classes: [walk, upstairs, downstairs, sit, stand, lie]
batch: {size: 16, eval_size: 32}
optimizer: {type: adam, lr: 2e-3, betas: [0.9, 0.98], clip: 1.0}
schedule: {type: linear, warmup: 0.05}
train: {steps: 6000, eval_every: 500, log_every: 100}
