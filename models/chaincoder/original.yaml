# The original's size and schedule, fine-tuned on APPS. Add  init_from=RUN  to start from a run of pretrain.yaml.
task:
  type: chaincoder
  width: 768
  decoder_width: 512
  heads: 16
  sample_layers: 4
  encoder_layers: 4
  decoder_layers: 224
  checkpoint: true
  description: {type: pretrained, model: google-bert/bert-large-uncased}
  sampling: {k: 5, temperature: 0.1, shown: 4, hidden: 4}
sources:
  apps: {train: APPS/train, test: APPS/test, holdout: 0.02, verify: true, extra_examples: 5}
batch: {size: 8, lanes: 8}
curriculum:
  io: {shape: triangle, amplitude: 32, period: 7.4, unit: epochs}
  code: {shape: triangle, amplitude: 8, period: 18.7, unit: epochs}
optimizer: {type: adam, lr: 1e-4, clip: 0.5}
schedule: {type: inverse_sqrt, warmup: 10000}
train: {epochs: 100000, eval_every: 5000, save_every: 5000}
