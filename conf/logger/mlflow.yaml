# MLflow, beside the run's own files. The store is MLFLOW_TRACKING_URI, or else MLflow's default: ./mlflow.db.
defaults:
  - local
  - _self_

mlflow_experiment: ipu-core
name: null # null is the name of the run's folder, or SWEEP/JOB.
