"""Statistics and tables from run directories. Nothing here imports torch."""
