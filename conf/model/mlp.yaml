# @package _global_
model:
  _target_: fieldguide.models.LayerStack
  pixel_range: [-1, 1]
  init: torch
  layers:
    - dense: 256
    - batch_norm
    - relu
    - dropout: 0.25
    - dense: 128
    - batch_norm
    - relu

data:
  size: 32

trainer:
  max_epochs: 30
