steps:
  - flip: horizontal
  - {rotate: 20, fill: reflect}
  - resized_crop: {area: [0.4, 1.0]}
  - color_jitter: {brightness: 0.3, contrast: 0.3, saturation: 0.3, hue: 0.03}
  - erase: 0.25
  - {mixup: 0.2, p: 0.5}
  - {cutmix: 1.0, p: 0.25}
