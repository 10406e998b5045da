"""A program for TensorFlow 1.15, with its habits. `test_tf_programs.py` runs it through `ipu-core run`."""

import numpy as np
import tensorflow as tf
from tensorflow.python import ipu

X = np.random.RandomState(0).randn(64, 4, 4, 1).astype(np.float16)
Y = (X.sum((1, 2, 3)) > 0).astype(np.int32)


def master_weights(getter, name, *args, dtype=None, **kwargs):
    return tf.cast(getter(name, *args, dtype=tf.float32, **kwargs), dtype)


def keras_model(queue, losses, rate):
    def body(x, y):
        layers = tf.keras.layers
        model = tf.keras.Sequential(
            [layers.Flatten(input_shape=(4, 4, 1)), layers.BatchNormalization(), layers.Dense(2)]
        )
        loss = tf.losses.sparse_softmax_cross_entropy(y, model(tf.cast(x, tf.float32), training=True))
        return tf.train.AdamOptimizer(rate).minimize(loss, tf.train.get_or_create_global_step()), losses.enqueue(loss)

    return ipu.loops.repeat(64, body, infeed_queue=queue)


def pipeline(queue, losses, rate):
    def first(rate, x, y):
        with tf.variable_scope("first", custom_getter=master_weights, use_resource=True):
            x = tf.nn.conv2d(x, tf.get_variable("kernel", (3, 3, 1, 4), tf.float16), 1, "SAME")
        return rate, ipu.normalization_ops.group_norm(x) + x, y

    def second(rate, x, y):
        return rate, tf.losses.sparse_softmax_cross_entropy(y, tf.layers.dense(tf.layers.flatten(x), 2))

    def optimize(rate, loss):
        return ipu.pipelining_ops.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(rate), loss)

    settings = dict(infeed_queue=queue, outfeed_queue=losses, optimizer_function=optimize, outfeed_loss=True)
    return ipu.pipelining_ops.pipeline([first, second], 4, repeat_count=16, inputs=[rate], **settings)


def train(build, ipus):
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(8, drop_remainder=True)
        queue, losses = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        with tf.device("cpu"):
            rate = tf.placeholder(tf.float32, [])
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            step = ipu.ipu_compiler.compile(lambda rate: build(queue, losses, rate), [rate])
        ipu.utils.move_variable_initialization_to_cpu()
        start, dequeue = [tf.global_variables_initializer(), queue.initializer], losses.dequeue()
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.matmuls.poplar_options = config.convolutions.poplar_options = {"partialsType": "half"}
    config.configure_ipu_system()
    with tf.Session(graph=graph) as session:
        session.run(start)
        session.run(step, {rate: 0.03})
        found = session.run(dequeue)
    ipu.config.reset_ipu_configuration()
    print(f"{build.__name__}: loss from {found[:8].mean():.3f} to {found[-8:].mean():.3f}")


train(keras_model, 1)
train(pipeline, 2)
