# Your own images. docs/data.md has the layouts.
_target_: ipu_core.data.folder
root: null # A folder of class folders, or of train, val and test folders of them, or a CSV file.
csv: null # A CSV file of labels and of file names relative to root.
val_csv: null
test_csv: null
use_test: true # Score a third split when the run finishes. Where there are only two, the second is for validation.
file_column: null # Their headings, where they are not the usual ones.
label_column: null
label_separator: null # For task=multilabel: what stands between a cell's labels, such as ';'.
decimal: null # For task=regression: point or comma, where the file does not tell how to read 1,234.
classes: null # The names, in the order of the model's outputs. null takes the training split's, sorted.
val_share: null # Of each class, where there is no validation split. null is 0.2.
full_check: false # Decode every file before training.
skip_unusable: false # Leave bad files out and count them. It brings the full check.
channels: 3 # Or 1, for grey.
background: 255 # The grey behind transparent pixels.
# The model sees (pixel / 255 - mean) / std.
mean: 0.5
std: 0.5
train_samples: null # Use only so many, balanced over the classes.
val_samples: null
split_seed: 0 # Chooses them, and the validation share.
image_size: null # A side, or [height,width]. null is 224, unless all the images are squares of one smaller size.
eval_resize: null # Resize the shorter side to this and cut out the centre. null keeps the whole picture.
random_crop: null # Train on random resized crops of at least this share of the area.
flip: false # Mirror half of the training images.
auto_augment: false
workers: auto # Processes that decode, resize and augment.
