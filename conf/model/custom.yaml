# Your own nn.Module: model._target_=my_file.MyNet, and +model.NAME=VALUE for its arguments.
_target_: ???
pixel_range: [0, 1]
