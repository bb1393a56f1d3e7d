# @package _global_
defaults:
  - /experiment/keras_defaults
  - override /data: leaves
  - override /model: cnn
  - override /augment: none
  - override /optimizer: adam
  - override /scheduler: none

published: "77"

model:
  layers:
    - conv: 32
    - relu
    - max_pool
    - dropout: 0.5
    - conv: 64
    - relu
    - max_pool
    - dropout: 0.5
    - conv: 128
    - relu
    - max_pool
    - dropout: 0.5
    - conv: 128
    - relu
    - max_pool
    - dropout: 0.5
    - dense: 256
    - relu
    - dropout: 0.5

data:
  size: 100
  batch_size: 10

trainer:
  max_epochs: 40
