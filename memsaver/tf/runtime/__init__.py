"""Models of TensorFlow's executor and of its allocator."""
