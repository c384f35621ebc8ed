"""Passes that edit a whole graph, such as inlining calls or enforcing a schedule."""
