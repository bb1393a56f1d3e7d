"""The format of a run directory. Nothing here imports torch."""
