# A row is a sample. docs/tables.md has the rules.
_target_: ipu_core.data.table
root: null # A CSV, TSV, JSON lines or Parquet file.
target: null # The column to predict. The others are the model's inputs.
ignore: null # Columns to leave out, as [id,date].
categorical: null # Columns whose numbers stand for categories, such as a postcode.
classes: null # The names, in the order of the model's outputs. null takes the target's, sorted.
label_separator: null # For task=multilabel: what stands between the labels in a cell.
decimal: null # point or comma, for a number such as 1,234 where the file does not show which it is.
split_column: split # If the file has it, its cells say train, val or test. null makes it an input.
val_file: null # Further files with the same columns.
test_file: null
val_share: null # Of the rows, where nothing else gives that split. null is 0.2.
test_share: null # null gives no test split.
split_seed: 0 # Chooses the shares' rows.
