ema:
  _target_: fieldguide.training.callbacks.create_ema
  decay: 0.999
