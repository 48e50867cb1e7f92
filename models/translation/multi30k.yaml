# English to German on Multi30k, sized for a CPU.
#   rayjobs train models/translation/multi30k.yaml root=DATA --out runs/multi30k
#   rayjobs eval runs/multi30k --split test
task:
  type: translation
  subwords: {size: 5000}
  width: 128
  heads: 4
  encoder_layers: 4
  decoder_layers: 3
  feed_forward: 384
  dropout: 0.15
  attention_dropout: 0
  activation_dropout: 0
  bleu: final
sources:
  multi30k:
    train: {src: multi30k/train.en.gz, tgt: multi30k/train.de.gz}
    valid: {src: multi30k/val.en.gz, tgt: multi30k/val.de.gz}
    test: {src: multi30k/test_2016_flickr.en.gz, tgt: multi30k/test_2016_flickr.de.gz}
batch: {size: 1400, unit: tokens}
optimizer: {type: adamw, lr: 3e-3, betas: [0.9, 0.98], weight_decay: 0.05, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {epochs: 13, eval_every: 400, save_every: 400, log_every: 50}
