"""One job: config, data, fit, test, run directory, report."""
