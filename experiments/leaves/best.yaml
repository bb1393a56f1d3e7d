# @package _global_
defaults:
  - override /data: leaves

published: "77"

data:
  size: 224
  val_fraction: 0 # the solved head needs no validation, so those images train
