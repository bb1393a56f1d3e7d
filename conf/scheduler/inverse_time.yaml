_target_: fieldguide.training.schedules.inverse_time
interval: step
decay: 1.0e-6
