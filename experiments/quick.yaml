# @package _global_
# A first look at a folder of photos: quicker than the default, and less accurate.
model:
  backbone: mobilenetv3_large_100.ra_in1k

data:
  size: 160
  resize: crop
