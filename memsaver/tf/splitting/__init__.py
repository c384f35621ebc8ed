"""Runs regions of a graph as loops over chunks, so that large tensors never exist whole."""
