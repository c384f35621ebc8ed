"""What TensorFlow and JAX share of XLA: how it assigns buffers, and how it keeps an order."""
