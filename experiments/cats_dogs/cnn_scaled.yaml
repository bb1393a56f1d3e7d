# @package _global_
defaults:
  - /experiment/cats_dogs/cnn_augmented
  - _self_

published: 72–76 (val)

model:
  pixel_range: [-1, 1]
