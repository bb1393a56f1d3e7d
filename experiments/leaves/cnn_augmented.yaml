# @package _global_
defaults:
  - /experiment/leaves/cnn
  - override /augment: flip

published: null
