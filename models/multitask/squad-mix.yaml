# BERT-tiny on SQuAD, mixed with masked language modelling and answer matching at PALM's default ratios.
# Runs are compared on held-out training questions, which keeps SQuAD dev for `rayjobs eval --split test`.
task:
  type: multitask
  backbone: google/bert_uncased_L-2_H-128_A-2
  max_length: 384
sources:
  squad: {head: qa, train: squad/train-subset-v1.1.json.gz, holdout: 600, test: squad/dev-v1.1.json.gz}
  wiki: {head: mlm, train: wikitext-2/wiki.train.tokens.gz, limit: 6000, holdout: 50, ratio: 0.4, batch: {size: 6}}
  match:
    head: match
    train: palm/am4mrqa/train.txt
    format: tsv
    names: [label, text, pair]
    holdout: 150
    ratio: 0.4
batch: {size: 16, sort: true, eval_size: 32}
optimizer: {type: adamw, lr: 5e-4, weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {steps: 600, eval_every: 150, log_every: 50}
