name: flowers
