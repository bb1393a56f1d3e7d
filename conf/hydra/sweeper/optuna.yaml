_target_: fieldguide.sweeps.search.OptunaSweeper
n_trials: 20
n_jobs: 1 # trials that the launcher gets at once
metric: accuracy # on validation; or balanced_accuracy, macro_f1, loss, or a NAME under metrics
params: null # the search space, if it is not on the command line
_recursive_: false
_convert_: all
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
pruner: # null for none
  _target_: optuna.pruners.MedianPruner
  n_startup_trials: 5
  n_warmup_steps: 2
