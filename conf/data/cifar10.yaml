_target_: ipu_core.data.cifar10
root: null # The Python or binary archive, packed or not, or class folders. null tries the cache, then a download.
# The model sees (pixel / 255 - mean) / std. These are the training set's own.
mean: [0.491, 0.482, 0.447]
std: [0.247, 0.243, 0.262]
train_samples: null # Use only so many, balanced over the classes.
val_samples: null
split_seed: 0 # Chooses them.
image_size: null # A side, or [height,width]. null keeps the images' own.
eval_resize: null # Resize the shorter side to this and cut out the centre. null keeps the whole picture.
random_crop: null # Train on random resized crops of at least this share of the area.
flip: false # Mirror half of the training images.
auto_augment: false
workers: auto # Processes that decode, resize and augment.
