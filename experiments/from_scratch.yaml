# @package _global_
# What the studies' `scratch` recipes share. The first layer halves the image, which makes it cheap.
defaults:
  - override /model: cnn
  - override /optimizer: muon
  - override /scheduler: one_cycle

model:
  mirror: true
  layers:
    - {conv: 24, kernel: 4, stride: 2, padding: 1, bias: false}
    - batch_norm
    - relu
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
    - global_pool

data:
  size: 64
  resize: squash
  batch_size: 64

augment:
  steps:
    - flip: horizontal
    - rotate: 15
    - resized_crop: {area: [0.35, 1]}
    - color_jitter: {brightness: 0.3, contrast: 0.3, saturation: 0.5, hue: 0.04}

scheduler:
  warmup: 0.1

fit:
  keep: last
