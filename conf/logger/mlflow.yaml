_target_: fieldguide.training.loggers.create_mlflow_logger
experiment_name: fieldguide
tracking_uri: null # by default MLFLOW_TRACKING_URI, or mlflow.db beside the run directory
