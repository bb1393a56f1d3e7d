_target_: torch.optim.SGD
lr: 0.02
weight_decay: 0.0005
momentum: 0.9
nesterov: true
