# The authors' weights, untouched:  rayjobs train models/limu/uci-published.yaml root=DATA --out RUN
extends: uci-classify.yaml
task:
  weights: [uci-har/published-encoder.safetensors, uci-har/published-classifier.safetensors]
  classifier: {standardize: false}
train: {steps: 0}
