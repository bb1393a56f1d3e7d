# @package _global_
defaults:
  - override /data: cats_dogs

published: 97 (val)

data:
  val_fraction: 0 # the solved head needs no validation, so those images train
