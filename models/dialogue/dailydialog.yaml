# All three phases on DailyDialog, sized for a CPU.
#   rayjobs train models/dialogue/dailydialog.yaml root=DATA --out runs/dailydialog
task:
  type: dialogue
  vocab: {size: 4000, lower: true}
  embedding_width: 96
  width: 128
  dropout: 0.1
  temperature: 0.7 # at 1, a discriminator of this size stays close to chance: see docs/dialogue.md
  likelihood: {share: 10}
  discriminator: {share: 2, lr_scale: 0.4}
  adversarial: {share: 3, lr_scale: 0.2, discriminator_steps: 1, teacher_forcing: 0.25}
sources:
  dailydialog:
    train: {src: dailydialog/train.src.gz, tgt: dailydialog/train.tgt.gz}
    valid: {src: dailydialog/valid.src.gz, tgt: dailydialog/valid.tgt.gz}
    test: {src: dailydialog/test.src.gz, tgt: dailydialog/test.tgt.gz}
batch: {size: 64, eval_size: 256}
optimizer: {type: adam, lr: 8e-3, clip: 5}
schedule: {type: linear, warmup: 0.03, floor: 0.05}
train: {steps: 3000, eval_every: 1000, log_every: 50}
