# @package _global_
defaults:
  - /experiment/keras_defaults
  - override /data: flowers
  - override /model: cnn
  - override /augment: none
  - override /optimizer: rmsprop
  - override /scheduler: inverse_time

model:
  layers:
    - {conv: 32, padding: same}
    - relu
    - {conv: 16, padding: same}
    - leaky_relu: 0.5
    - batch_norm: {eps: 0.001, momentum: 0.01}
    - max_pool
    - dropout: 0.25
    - dense: 100
    - relu
    - dropout: 0.5

data:
  classes: [Tulip, Sunflower, Rose, Dandelion, Daisy]
  size: 64
  batch_size: 32
  val_fraction: 0.1
  test_fraction: 0.1

optimizer:
  lr: 0.0001

fit:
  keep: best

trainer:
  max_epochs: 30
