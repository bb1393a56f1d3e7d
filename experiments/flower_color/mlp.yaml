# @package _global_
defaults:
  - /experiment/flower_color/cnn
  - override /model: mlp
  - override /optimizer: adam
  - override /scheduler: none

published: "26.3"

model:
  layers:
    - dense: 128
    - relu
    - batch_norm: {eps: 0.001, momentum: 0.01}
    - dense: 256
    - relu
    - batch_norm: {eps: 0.001, momentum: 0.01}
    - dense: 512
    - relu
    - batch_norm: {eps: 0.001, momentum: 0.01}
    - dense: 1024
    - relu
    - dropout: 0.2
