"""Works out the shapes, memory and time of a TensorFlow graph, and builds its core graph.

The user's graph is only read here, except that `input_sizes.guard` adds asserts to it.
"""
