"""Exposes the base class of the objects whose variables TensorFlow tracks through attributes."""

import tensorflow as tf

Trackable = tf.__internal__.tracking.Trackable  # a variable, a module, a layer or a loaded object
