_target_: lightning.pytorch.loggers.WandbLogger
project: fieldguide
offline: false
