"""Reads and edits TensorFlow graphs. Nothing here estimates memory or time."""
