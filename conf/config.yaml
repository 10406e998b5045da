defaults:
  - model: cnn
  - data: fashion_mini
  - task: classification
  - ipu: single
  - precision: fp32
  - trainer: poptorch
  - optimizer: adamw
  - schedule: cosine
  - logger: local
  - callbacks: null
  - _self_
  - experiment: null
  - debug: null
  - override hydra/launcher: processes
  # A run writes its own train.log.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # Decides the first weights, the order of the samples and every random draw.
epochs: 6 # Passes over the training data.
max_steps: null # Stop early, without changing the schedule.
mixup_alpha: 0.0 # Above 0, blend each training image with its neighbour by a share drawn from Beta(alpha, alpha).
device: auto # auto, ipu, cuda or cpu. The last two emulate the IPU.
processes: null # Start so many processes on this machine. Null takes those of a launcher, or else ipu.stage_processes.
distributed: auto # Under a launcher of several processes, whose collectives to use: auto, torch or horovod.

weights_from: null # Start a new run from the weights of this run, checkpoint folder or safetensors file.

monitor: null # The score that picks the best checkpoint, such as val_f1. Null takes the task's main score.
monitor_mode: null # min or max, where the name does not say which is better.

evaluation: # There is always one at the end of each epoch, and of the run.
  every_steps: null # Also evaluate after every so many steps.

early_stopping:
  patience: null # Finish after so many evaluations in a row in which the monitored score did not improve.
  min_delta: 0.0 # An improvement must be larger than this.

ema:
  decay: null # Evaluate and save a moving average of the weights, which keeps this share at each call.

checkpoint: # There is also one after each evaluation, and when the run is stopped.
  every_steps: 1000 # Also save after every so many steps. null never does.
  keep: 3 # The last so many stay, and the best.

require: # A run that misses one exits 3.
  min_val_accuracy: null
  max_val_loss: null
  min: null # Bounds on any score, as in +require.min.val_f1=0.8.
  max: null
  fits: false # That the planner expects real IPUs to hold the run. Checked before any training.

sweep: # With -m.
  jobs: 1 # How many run at once. They share out the cores, or the GPUs.
  skip_impossible: false # Run the other jobs, where some cannot run.
  stop_on_failure: false # Start no more jobs after one has failed.
  objective: val_loss # What a job returns to a sweeper that searches: a number in its summary.

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  # Hydra would write its own files before we can refuse a folder that holds another run.
  output_subdir: null
  callbacks:
    check:
      _target_: ipu_core.cli.train.CheckBeforeWriting
  job:
    name: train
  help:
    app_name: ipu-core
    template: |
      Train on Graphcore IPUs, or emulate them on a CPU or GPU.

        python train.py model=vit ipu=pipeline4        (installed: ipu-core train ...)
        python train.py -m model=resnet model.layers=8,14 seed=0,1

      == Groups (choose with group=option) ==

      $APP_CONFIG_GROUPS
      == Keys (set with key=value) ==

      $CONFIG
      --cfg job prints the config for your overrides, and --hydra-help lists Hydra's flags.
