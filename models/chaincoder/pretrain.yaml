# The original's size (1.0 B parameters in the decoder's layers), pre-trained on a folder of Python files.
task:
  type: chaincoder
  width: 768
  decoder_width: 512
  heads: 16
  sample_layers: 4
  encoder_layers: 4
  decoder_layers: 224
  checkpoint: true
sources:
  code: {kind: code, train: python, holdout: 0.001}
batch: {size: 8, lanes: 8}
optimizer: {type: adam, lr: 1e-4, clip: 0.5}
schedule: {type: inverse_sqrt, warmup: 10000}
train: {steps: 1000000, eval_every: 5000, save_every: 5000}
