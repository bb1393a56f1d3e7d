# @package _global_
defaults:
  - /experiment/cats_dogs/cnn
  - override /augment: flip_rotate

published: 58–69 (val)
