# @package _global_
defaults:
  - override /data: flower_color

published: "68"

data:
  val_fraction: 0 # the solved head needs no validation, so those images train
