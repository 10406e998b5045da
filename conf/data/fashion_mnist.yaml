_target_: ipu_core.data.fashion_mnist
root: null # A folder of the four IDX files. null tries Debian's copy, the cache, then a download.
# The model sees (pixel / 255 - mean) / std. These are the training set's own.
mean: 0.286
std: 0.353
