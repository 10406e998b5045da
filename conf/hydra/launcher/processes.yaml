# A fresh process on this machine for each job. Its settings are the keys under `sweep`.
_target_: ipu_core.cli.launcher.SweepLauncher
