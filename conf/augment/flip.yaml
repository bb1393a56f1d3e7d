steps:
  - flip: horizontal
