steps:
  - flip: horizontal
  - resized_crop: {area: [0.7, 1.0], ratio: [0.9, 1.1]}
  - color_jitter: {brightness: 0.15, contrast: 0.15, saturation: 0.15}
