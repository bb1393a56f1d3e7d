# @package _global_
defaults:
  - /experiment/keras_defaults
  - override /data: cats_dogs
  - override /model: cnn
  - override /augment: none
  - override /optimizer: adam
  - override /scheduler: none

published: 61 (val)

model:
  pixel_range: [0, 255]
  layers:
    - conv: 32
    - relu
    - max_pool
    - conv: 32
    - relu
    - max_pool
    - dropout: 0.2
    - dense: 64
    - relu

data:
  size: 160
  batch_size: 32

trainer:
  max_epochs: 20
