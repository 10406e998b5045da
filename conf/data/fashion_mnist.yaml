_target_: ipu_core.data.fashion_mnist
root: null # A folder of the four IDX files. null tries Debian's copy, the cache, then a download.
# The model sees (pixel / 255 - mean) / std.
mean: 0.0
std: 1.0
