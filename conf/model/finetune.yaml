# @package _global_
defaults:
  - pretrained
  - override /augment: standard
  - _self_

model:
  frozen_epochs: 1
  lr_scale: 0.01

trainer:
  max_epochs: 6
