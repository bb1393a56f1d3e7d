# @package _global_
defaults:
  - /experiment/keras_defaults
  - override /data: flower_color
  - override /model: cnn
  - override /augment: none
  - override /optimizer: rmsprop
  - override /scheduler: inverse_time

published: "57.9"

model:
  layers:
    - conv: 32
    - relu
    - max_pool
    - dense: 64
    - relu
    - dropout: 0.5

data:
  size: 128
  batch_size: 64
  val_fraction: 0.09
  test_fraction: 0.1

trainer:
  max_epochs: 30
