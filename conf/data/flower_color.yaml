name: flower_color
display_names:
  "0": phlox
  "1": rose
  "2": calendula
  "3": iris
  "4": max chrysanthemum
  "5": bellflower
  "6": viola
  "7": rudbeckia laciniata
  "8": peony
  "9": aquilegia
