_target_: ipu_core.data.fashion_mnist
root: null # A folder of the four IDX files. null tries Debian's copy, the cache, then a download.
# The model sees (pixel / 255 - mean) / std. These are the training set's own.
mean: 0.286
std: 0.353
train_samples: null # Use only so many, balanced over the classes.
val_samples: null
split_seed: 0 # Chooses them.
image_size: null # A side, or [height,width]. null keeps the images' own.
eval_resize: null # Resize the shorter side to this and cut out the centre. null keeps the whole picture.
random_crop: null # Train on random resized crops of at least this share of the area.
flip: false # Mirror half of the training images.
auto_augment: false
workers: auto # Processes that decode, resize and augment.
