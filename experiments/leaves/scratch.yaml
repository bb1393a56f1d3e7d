# @package _global_
defaults:
  - /experiment/from_scratch
  - override /data: leaves

published: "77"

model:
  layers:
    - {conv: 16, kernel: 4, stride: 2, padding: 1, bias: false}
    - max_pool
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
    - {conv: 96, padding: same, bias: false}
    - max_pool
    - batch_norm
    - relu
    - {conv: 192, padding: same, bias: false}
    - batch_norm
    - relu
    - global_pool

data:
  size: 128
  resize: pad
  batch_size: 32

augment:
  steps:
    - flip: horizontal
    - {rotate: 8, fill: edge}
    - {shift: 0.04, fill: edge}

trainer:
  max_epochs: 40
