# Weights & Biases, beside the run's own files.
defaults:
  - local
  - _self_

mode: online # online, or offline, which needs no account.
project: ipu-core
entity: null # null is your default team.
name: null # null is the name of the run's folder, or SWEEP/JOB.
tags: []
