"""A ResNet in float16 with stochastic rounding, written for Graphcore's TensorFlow 1.15."""

import argparse

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import ipu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--precision", choices=["float16", "float32"], default="float16")
parser.add_argument("--nearest", action="store_true", help="round to nearest")
parser.add_argument("--partials", choices=["float", "half"], default="float")
parser.add_argument("--samples", type=int, default=3200)
parser.add_argument("--size", type=int, default=32, help="of an image's side")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
BATCH, RATE, LOSS_SCALE, VALIDATION_BATCHES = 32, 0.01, 256, 10
layers = tf.keras.layers


def generated(samples, seed):
    """Ten classes, each a colour of its own under noise."""
    random = np.random.RandomState(seed)
    labels = random.randint(10, size=samples).astype(np.int32)
    colours = np.random.RandomState(0).rand(10, 1, 1, 3)
    images = (colours[labels] + random.rand(samples, args.size, args.size, 3)) / 2
    dataset = tf.data.Dataset.from_tensor_slices((images.astype(args.precision), labels))
    return ipu.ipu_infeed_queue.IPUInfeedQueue(dataset.repeat().batch(BATCH, drop_remainder=True))


stem, head = layers.Conv2D(16, 3, padding="same", activation="relu"), layers.Dense(10)
blocks = [
    (
        layers.BatchNormalization(momentum=0.9),
        layers.Conv2D(width, 3, stride, padding="same", activation="relu"),
        layers.Conv2D(width, 3, padding="same"),
        layers.Conv2D(width, 2, stride, padding="same") if stride > 1 else tf.identity,
    )
    for width, stride in ((16, 1), (32, 2), (64, 2))
]


def resnet(x):
    """Its weights take the dtype of `x`. Batch norm always uses the batch's own statistics."""
    x = stem(x)
    for norm, first, second, shortcut in blocks:
        x = norm(x, training=True)
        x = tf.nn.relu(second(first(x)) + shortcut(x))
    return head(tf.reduce_mean(x, axis=(1, 2)))


def train(total, images, labels):
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=resnet(images)))
    update = tf.train.MomentumOptimizer(RATE / LOSS_SCALE, 0.9).minimize(loss * LOSS_SCALE)
    return total + tf.cast(loss, tf.float32), update


def validate(total, images, labels):
    correct = tf.equal(tf.argmax(resnet(images), axis=1, output_type=tf.int32), labels)
    return total + tf.reduce_mean(tf.cast(correct, tf.float32))


config = ipu.config.IPUConfig()
config.auto_select_ipus = 1
config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.from_bool(not args.nearest)
config.matmuls.poplar_options = config.convolutions.poplar_options = {"partialsType": args.partials}
config.configure_ipu_system()
ipu.utils.reset_ipu_seed(0)
tf.set_random_seed(0)

batches = args.samples // BATCH
training, validation = generated(args.samples, seed=1), generated(VALIDATION_BATCHES * BATCH, seed=2)
with ipu.scopes.ipu_scope("/device:IPU:0"):
    losses = ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(batches, train, [0.0], training))
    accuracies = ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(VALIDATION_BATCHES, validate, [0.0], validation))

print(f"{sum(np.prod(each.shape.as_list()) for each in tf.trainable_variables())} parameters, {head.kernel.dtype.name}")
with tf.Session() as session:
    session.run([tf.global_variables_initializer(), training.initializer, validation.initializer])
    for epoch in range(args.epochs):
        print(f"Epoch {epoch + 1}: loss {session.run(losses)[0] / batches:.3f}")
    print(f"Validation accuracy: {session.run(accuracies)[0] / VALIDATION_BATCHES:.3f}")
