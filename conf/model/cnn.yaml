# @package _global_
defaults:
  - override /augment: standard
  - override /optimizer: muon

model:
  _target_: fieldguide.models.LayerStack
  pixel_range: [-1, 1]
  init: torch
  layers:
    - {conv: 32, padding: same, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 64, padding: same, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 128, padding: same, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 128, padding: same, bias: false}
    - batch_norm
    - relu
    - {conv: 256, padding: same, bias: false, stride: 2}
    - batch_norm
    - relu
    - global_pool

data:
  size: 64

fit:
  label_smoothing: 0.1

trainer:
  max_epochs: auto
