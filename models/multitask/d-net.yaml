# D-NET's mix and PALM's training settings, on the samples of PALM's three formats. Its files of token ids need a
# cased BERT vocabulary. D-NET used BERT-large on the full MRQA sets, on eight GPUs.
task:
  type: multitask
  backbone: google-bert/bert-base-cased
  max_length: 512
sources:
  mrqa: {head: qa, train: palm/mrqa/train.json, valid: mrqa/sample.jsonl}
  text: {head: mlm, train: palm/mlm4mrqa/mlm.txt.gz, ratio: 2.0}
  match: {head: match, train: palm/am4mrqa/train.txt, format: tsv, names: [label, text, pair], ratio: 0.8}
batch: {size: 32, lanes: 8}
optimizer: {type: adamw, lr: 3e-5, weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {epochs: 2, ema: 0.9999, log_every: 100, save_every: 10000}
