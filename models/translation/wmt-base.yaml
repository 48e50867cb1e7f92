# The base Transformer on WMT English-German, with the settings of PaddlePaddle's hapi: 8 GPUs, 4,096 tokens each.
# Put plain, untokenised text under DATA/wmt.
task:
  type: translation
  subwords: {size: 32000}
  width: 512
  heads: 8
  encoder_layers: 6
  decoder_layers: 6
  feed_forward: 2048
  dropout: 0.1
  smoothing: 0.1
  max_length: 256
  beam: 5
sources:
  wmt:
    train: {src: wmt/train.en, tgt: wmt/train.de}
    valid: {src: wmt/newstest2013.en, tgt: wmt/newstest2013.de}
    test: {src: wmt/newstest2014.en, tgt: wmt/newstest2014.de}
batch: {size: 32768, unit: tokens, lanes: 8}
optimizer: {type: adam, lr: 2.0, betas: [0.9, 0.997], eps: 1e-9}
schedule: {type: inverse_sqrt, warmup: 8000, width: 512}
train: {steps: 100000, eval_every: 5000, save_every: 5000, log_every: 100}
resources: {workers: 8, gpus: 1}
