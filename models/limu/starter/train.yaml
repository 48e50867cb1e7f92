# Activities from simulated recordings, training the encoder and the classifier together. To pre-train first:
#   rayjobs train pretrain.yaml --out runs/encoder
#   rayjobs train train.yaml init_from=runs/encoder task.mode=frozen --out runs/frozen
extends: pretrain.yaml
task:
  mode: joint
  labels: {rate: 0.5}        # the share of one-second training pieces that keep their label
  classifier: {dropout: 0.2}
optimizer: {lr: 1e-2}
train: {steps: 150, eval_every: 25}
