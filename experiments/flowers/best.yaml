# @package _global_
defaults:
  - override /data: flowers

model:
  backbone: vit_small_patch16_224.augreg_in21k

data:
  resize: crop
  val_fraction: 0 # the solved head needs no validation, so those images train
