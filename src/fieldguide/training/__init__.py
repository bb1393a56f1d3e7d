"""The Trainer, its callbacks and loggers, optimizers and schedules."""
