"""The `resnet_rounding` recipe in plain Keras and float32. Of ipu-core it uses only the images and their order."""

import sys

import keras
import numpy as np
from keras import layers

from ipu_core.data import cifar10
from ipu_core.data.order import training_rows

SEED, EPOCHS, BATCH = 0, 5, 32


def resnet8():
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.Rescaling(1 / 255)(images))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        x = layers.BatchNormalization(momentum=0.9)(x)
        shortcut = x if stride == 1 else layers.Conv2D(width, 2, stride, padding="same")(x)
        x = layers.Conv2D(width, 3, stride, padding="same", activation="relu")(x)
        x = layers.ReLU()(layers.Conv2D(width, 3, padding="same")(x) + shortcut)
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


if __name__ == "__main__":
    data = cifar10(sys.argv[1] if len(sys.argv) > 1 else None, mean=0.0, std=1.0)
    train, val = ((np.moveaxis(split.images, 1, -1), split.labels) for split in (data.train, data.val))
    keras.utils.set_random_seed(SEED)
    model = resnet8()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, metrics=["accuracy"])
    for epoch in range(EPOCHS):
        rows = training_rows(len(data.train), SEED, epoch)[: len(data.train) // BATCH * BATCH]
        model.fit(train[0][rows], train[1][rows], BATCH, shuffle=False, validation_data=val, verbose=2)
