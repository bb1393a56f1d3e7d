# @package _global_
defaults:
  - /experiment/flower_color/cnn
  - override /augment: flip_rotate

published: "68"
