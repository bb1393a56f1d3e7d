name: leaves
channels: 1
val_fraction: 0.125
test_fraction: 0.125
