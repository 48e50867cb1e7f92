# DistilBERT, already fine-tuned on SQuAD, with its own trained head. `train.steps=0` scores it as published.
task:
  type: multitask
  backbone: distilbert/distilbert-base-cased-distilled-squad
  max_length: 384
sources:
  squad: {head: qa, train: squad/train-subset-v1.1.json.gz, valid: squad/dev-v1.1.json.gz}
batch: {size: 12, eval_size: 512}
optimizer: {type: adamw, lr: 1e-5, weight_decay: 0.1, decay: matrices, clip: 1.0}
schedule: {type: linear, warmup: 0.1}
train: {steps: 1000, eval_every: 1000}
