# LIMU-GRU with 1% of the labels:  rayjobs train models/limu/uci-classify.yaml root=DATA init_from=ENCODER
task:
  type: limu
  mode: frozen
  split: {by: window}
  labels: {rate: 0.01}
  classifier: {input_dropout: 0.4, dropout: 0.5}
sources:
  uci:
    train: {data: uci-har/data_20_120.npy, labels: uci-har/label_20_120.npy}
    label_columns: [activity, user]
    columns: {label: activity, subject: user}
    classes: [walk, upstairs, downstairs, sit, stand, lie]
batch: {size: 128, eval_size: 1024}
optimizer: {type: adam, lr: 1.5e-2}
train: {steps: 200, eval_every: 20}
