defaults:
  - folder # ipu-core's reader of image folders, with all its keys.
  - _self_

root: data/clothes # A folder for each class. A fifth of the images are held out for validation.
channels: 1 # 3 for colour.
image_size: 28 # The side of the square that each image is resized to.
workers: 0 # auto decodes in other processes, which pays for larger images.
