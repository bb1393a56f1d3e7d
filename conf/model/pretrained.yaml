# @package _global_
model:
  _target_: fieldguide.models.Backbone
  backbone: vit_small_patch14_dinov2.lvd142m
  pretrained: true
  weights_file: null
  head_init: solved # or random, for a plain linear probe
  earlier_blocks: [0.5, 0.75] # depths at which a vision transformer's patches are read too

data:
  size: ${input_size:${model.backbone}}

# The head starts from a solved fit, so a few epochs are enough.
trainer:
  max_epochs: 3
