# 6,000 training and 1,000 test images of Fashion-MNIST, inside the package.
_target_: ipu_core.data.fashion_mini
# The model sees (pixel / 255 - mean) / std. These are the training set's own.
mean: 0.286
std: 0.353
