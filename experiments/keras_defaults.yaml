# @package _global_
# What the four studies share, and where Keras differs from PyTorch. Recipes build on this.
model:
  init: glorot
  pixel_range: [0, 1]

data:
  resize: squash

optimizer:
  eps: 1.0e-7

fit:
  keep: last
  label_smoothing: 0.0
