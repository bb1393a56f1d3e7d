# Follows the validation loss.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: epoch
factor: 0.3
patience: 3
