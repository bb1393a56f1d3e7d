_target_: fieldguide.tasks.losses.CrossEntropyLoss
