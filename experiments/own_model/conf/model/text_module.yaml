defaults:
  - transformer
  - _self_

_target_: text_module.TextModule
