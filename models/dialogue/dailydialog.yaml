# All three phases on DailyDialog, sized for a CPU.
#   rayjobs train models/dialogue/dailydialog.yaml root=DATA --out runs/dailydialog
task:
  type: dialogue
  vocab: {size: 4000, lower: true}
  embedding_width: 96
  width: 128
  dropout: 0.1
  likelihood: {share: 4}
  discriminator: {share: 3, lr_scale: 0.5}
  adversarial: {share: 1, lr_scale: 0.1, discriminator_steps: 1, teacher_forcing: 0.1}
sources:
  dailydialog:
    train: {src: dailydialog/train.src.gz, tgt: dailydialog/train.tgt.gz}
    valid: {src: dailydialog/valid.src.gz, tgt: dailydialog/valid.tgt.gz}
    test: {src: dailydialog/test.src.gz, tgt: dailydialog/test.tgt.gz}
batch: {size: 64, eval_size: 256}
optimizer: {type: adam, lr: 8e-3, clip: 5}
schedule: {type: linear, warmup: 0.03, floor: 0.05}
train: {steps: 4000, eval_every: 1000, log_every: 50}
