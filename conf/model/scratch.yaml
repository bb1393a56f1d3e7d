# @package _global_
# Any timm architecture from random weights. +model.kwargs.NAME=VALUE goes to timm.create_model.
defaults:
  - override /augment: standard

model:
  _target_: fieldguide.models.Backbone
  backbone: resnet18
  pretrained: false
  lr_scale: 1.0
  head_init: random

data:
  size: ${input_size:${model.backbone}}

fit:
  label_smoothing: 0.1

trainer:
  max_epochs: auto
