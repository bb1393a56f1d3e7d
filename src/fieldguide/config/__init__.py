"""Composes the config of a job from overrides and files, with Hydra."""
