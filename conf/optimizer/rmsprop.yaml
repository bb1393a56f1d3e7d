_target_: torch.optim.RMSprop
lr: 0.001
weight_decay: 0.0
alpha: 0.9
eps: 1.0e-7
