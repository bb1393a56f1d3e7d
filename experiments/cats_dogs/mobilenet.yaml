# @package _global_
defaults:
  - override /data: cats_dogs
  - override /model: pretrained
  - override /augment: flip_rotate
  - override /optimizer: adam
  - override /scheduler: none

published: 97 (val), 52 (test)

model:
  backbone: mobilenetv2_100.ra_in1k

data:
  size: 160
  resize: squash
  batch_size: 32

optimizer:
  eps: 1.0e-7

fit:
  keep: last

trainer:
  max_epochs: 20
