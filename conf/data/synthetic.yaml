# A fixed pattern for each class, under noise: for trying a config out.
_target_: ipu_core.data.synthetic
train_samples: 1024
val_samples: 256
test_samples: null
channels: 3
image_size: 32 # Or [height,width].
classes: 10 # For task=regression, the targets run from 0 to one less than this.
# The model sees (pixel / 255 - mean) / std.
mean: 0.5
std: 0.25
eval_resize: null # Resize the shorter side to this and cut out the centre. null keeps the whole picture.
random_crop: null # Train on random resized crops of at least this share of the area.
flip: false # Mirror half of the training images.
auto_augment: false
workers: auto # Processes that decode, resize and augment.
