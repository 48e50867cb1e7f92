# The sizes and settings of ctr4si's word RNN for sentence completion, on DATA/train.txt and DATA/valid.txt.
task:
  type: lm
  bidirectional: true
  embedding: 200
  width: 600
  projection: 400
  layers: 2
  tied: false
  shared_embedding: false
  bias: false
  dropout: 0.1
  input_dropout: 0
  init_range: 0.05
  min_length: 10
  max_length: 80
  vocab: {size: null, min_count: 6, lower: true}
sources:
  text: {train: train.txt, valid: valid.txt}
batch: {size: 20, sort: true, eval_size: 10}
# The original has lr 0.5 and clip 5 on a loss per sentence. Ours is per token, so these suit sentences of 25 tokens.
optimizer: {type: sgd, lr: 12.5, clip: 0.2}
schedule: {type: step, after: 5, every: 1, factor: 0.5, unit: epochs}
train: {epochs: 10}
