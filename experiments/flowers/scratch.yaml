# @package _global_
defaults:
  - /experiment/from_scratch
  - override /data: flowers

data:
  classes: [Tulip, Sunflower, Rose, Dandelion, Daisy]
  val_fraction: 0.1
  test_fraction: 0.1

trainer:
  max_epochs: 24
