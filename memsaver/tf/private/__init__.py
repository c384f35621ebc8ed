"""Holds all uses of TensorFlow's private API, so that a new release breaks one folder at most."""
