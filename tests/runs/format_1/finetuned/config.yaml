seed: 0
out: finetuned
note: null
published: null
data:
  path: null
  name: flowers
  columns:
    file: null
    label: null
    split: null
    group: null
  classes: null
  display_names: {}
  size: 32
  channels: 3
  resize: pad
  background: 255
  val_fraction: 0.15
  test_fraction: 0.15
  test_share_of_val: 0.5
  split_seed: 0
  folds: null
  fold: null
  batch_size: 32
fit:
  keep: last
  monitor: loss
  patience: null
  label_smoothing: 0.0
  class_weights: null
  find_lr: false
trainer:
  max_epochs: 3
  accelerator: cpu
  devices: 1
  precision: 32-true
augment:
  steps:
  - flip: horizontal
  - resized_crop:
      area:
      - 0.7
      - 1.0
      ratio:
      - 0.9
      - 1.1
  - color_jitter:
      brightness: 0.15
      contrast: 0.15
      saturation: 0.15
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.002
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  _target_: fieldguide.training.schedules.warmup_cosine
  interval: step
  warmup: 0.25
model:
  _target_: fieldguide.models.Backbone
  backbone: test_efficientnet
  pretrained: false
  weights_file: null
  earlier_blocks:
  - 0.5
  - 0.75
  frozen_epochs: 1
  lr_scale: 0.01
