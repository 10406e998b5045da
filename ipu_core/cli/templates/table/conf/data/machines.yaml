defaults:
  - table # ipu-core's reader of tables, with all its keys.
  - _self_

root: data/machines.csv # A fifth of the rows are held out for validation.
target: state # The column to predict. The others are the inputs.
