# @package _global_
defaults:
  - override /data: digits
  - override /model: cnn
  - override /augment: none

data:
  size: 16
  batch_size: 64

trainer:
  max_epochs: 8
