# @package _global_
defaults:
  - /experiment/from_scratch
  - override /data: flower_color

published: "68"

model:
  layers:
    - {conv: 32, kernel: 4, stride: 2, padding: 1, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 64, padding: same, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 128, padding: same, bias: false}
    - batch_norm
    - relu
    - global_pool

data:
  batch_size: 32
  val_fraction: 0.09
  test_fraction: 0.1

augment:
  steps:
    - flip: horizontal
    - rotate: 180
    - resized_crop: {area: [0.4, 1]}
    - color_jitter

trainer:
  max_epochs: 160
