"""Graphcore's TensorFlow on stock TensorFlow. `ipu` stands in for `tensorflow.python.ipu`."""
