_target_: fieldguide.tasks.losses.FocalLoss
gamma: 2.0
