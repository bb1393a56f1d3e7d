steps:
  - flip: horizontal
  - flip: vertical
  - {rotate: 72, fill: reflect, interpolation: nearest}
