# The search behind uci-classify.yaml:  rayjobs tune models/limu/uci-sweep.yaml root=DATA init_from=ENCODER
extends: uci-classify.yaml
search:
  reduction: 3
  scheduler: none    # strong dropout starts slowly, and a trial takes only seconds
  space:
    optimizer.lr: {grid: [4e-3, 1.5e-2]}
    task.classifier.input_dropout: {grid: [0, 0.4, 0.7]}
    task.classifier.dropout: {grid: [0.2, 0.5]}
