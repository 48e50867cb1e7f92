# The rate, the regularisers and the depth for Multi30k, ranked by validation loss.
extends: multi30k.yaml
search:
  trials: 16
  scheduler: asha
  space:
    optimizer.lr: {loguniform: [1e-3, 8e-3]}
    optimizer.weight_decay: {loguniform: [1e-2, 3e-1]}
    task.dropout: {uniform: [0.05, 0.3]}
    task.encoder_layers: {choice: [3, 4, 6]}
