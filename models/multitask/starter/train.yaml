# Question answering, mixed with masked language modelling and answer matching, on a small BERT from scratch.
# To fine-tune a pretrained encoder, replace `scratch` with `backbone: google-bert/bert-base-uncased` and set lr to 3e-5.
root: data
task:
  type: multitask
  scratch: {width: 48, layers: 2, attention_heads: 4}
  dropout: 0.05
  max_length: 64
sources:
  questions: {head: qa, train: questions.train.json, valid: questions.valid.json, test: questions.test.json}
  text: {head: mlm, train: text.train.txt, valid: text.valid.txt, test: text.test.txt, ratio: 0.4}
  pairs: {head: match, train: pairs.train.tsv, valid: pairs.valid.tsv, test: pairs.test.tsv, ratio: 0.4}
batch: {size: 16, eval_size: 128}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {steps: 400, eval_every: 100, log_every: 20}
