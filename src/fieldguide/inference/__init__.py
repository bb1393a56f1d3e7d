"""Inference with a finished run: predict, evaluate and export."""
