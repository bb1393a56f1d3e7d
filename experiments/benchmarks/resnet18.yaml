# @package _global_
# What fastai's tutorials fine-tune, with every layer unfrozen from the first epoch.
defaults:
  - override /data: flowers
  - override /model: finetune

model:
  backbone: resnet18.a1_in1k
  frozen_epochs: 0

data:
  size: 224
  resize: crop
  batch_size: 64
