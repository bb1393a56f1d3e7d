# Later entries win: a model sets the recipe that suits it, and an experiment sets anything.
defaults:
  - _self_
  - augment: none
  - optimizer: adamw
  - scheduler: one_cycle
  - loss: cross_entropy
  - callbacks: none
  - logger: tensorboard
  - model: pretrained
  - data: folder
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0 # initial weights, batch order and augmentation; never the split
out: null # the run's directory, or the sweep's; by default a new one under runs/
note: null # free text, saved with the run
published: null # a figure from a paper, which tables show beside yours
accelerate: true # or false, or the names of speed measures

task:
  _target_: fieldguide.ClassificationTask # or a subclass of yours

metrics: {} # +metrics.NAME._target_=torchmetrics.CohenKappa

data:
  path: null
  name: null
  columns: {file: null, label: null, split: null, group: null}
  group_by: auto # or none, directory, or a regular expression whose first group is the id
  classes: null
  display_names: {}
  size: 64
  channels: 3
  resize: pad # or squash, crop
  background: 255
  val_fraction: 0.15
  test_fraction: 0.15
  test_share_of_val: 0.5
  split_seed: 0
  folds: null
  fold: null
  batch_size: 32

fit:
  keep: best # or last
  monitor: loss # the validation metric that keep and patience follow; or accuracy, or a NAME
  patience: null # stop after this many epochs with no gain
  label_smoothing: 0.0
  class_weights: null # or balanced, or {name: weight}
  find_lr: false # replace optimizer.lr with the learning-rate finder's suggestion

trainer: # takes any argument of Lightning's Trainer
  max_epochs: 20
  accelerator: auto
  devices: 1
  precision: auto

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: "" # used where out is null; if empty, a new directory under runs/
  sweep:
    dir: "" # the same for a sweep
