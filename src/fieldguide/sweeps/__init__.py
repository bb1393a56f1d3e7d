"""Grid sweeps and Optuna searches, on any Hydra launcher."""
