_target_: fieldguide.training.muon.Muon
lr: 0.006
weight_decay: 0.3
betas: [0.9, 0.99] # the first is the momentum of the filters too
eps: 1.0e-8
