seed: 0
out: format_1
note: null
published: null
data:
  path: shapes
  name: null
  columns:
    file: null
    label: null
    split: null
    group: null
  classes: null
  display_names: {}
  size: 16
  channels: 3
  resize: pad
  background: 255
  val_fraction: 0.15
  test_fraction: 0.15
  test_share_of_val: 0.5
  split_seed: 0
  folds: null
  fold: null
  batch_size: 8
fit:
  keep: best
  monitor: loss
  patience: null
  label_smoothing: 0.1
  class_weights: null
  find_lr: false
trainer:
  max_epochs: 12
  accelerator: auto
  devices: 1
  precision: 32-true
augment:
  steps:
  - flip: horizontal
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.02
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
  _target_: fieldguide.models.LayerStack
  pixel_range:
  - -1
  - 1
  init: torch
  layers:
  - conv: 8
  - relu
  - max_pool
  - batch_norm
  - dropout: 0.1
  - conv: 16
  - relu
  - global_pool
