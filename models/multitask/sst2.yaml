# BERT-tiny on SST-2.
task:
  type: multitask
  backbone: google/bert_uncased_L-2_H-128_A-2
  max_length: 128
sources:
  sst2: {head: classify, train: sst2/train.tsv.gz, valid: sst2/dev.tsv, columns: {text: sentence}}
batch: {size: 128, sort: true}
optimizer: {type: adamw, lr: 2e-4, weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {epochs: 2, eval_every: 200, log_every: 50}
