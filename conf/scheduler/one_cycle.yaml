_target_: fieldguide.training.schedules.warmup_cosine
interval: step
warmup: 0.25
