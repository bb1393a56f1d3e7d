# @package _global_
defaults:
  - /experiment/from_scratch
  - override /data: cats_dogs

published: 72–76 (val)

trainer:
  max_epochs: 40
