# This file only names the preset that plain `ipu-core train` runs. Put your settings in that preset.
defaults:
  - ipu_core # All the keys and defaults of the installed ipu-core.
  - _self_
  - override experiment: baseline
