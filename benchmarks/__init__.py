"""Measure what memsaver saves and what it costs. Run a job from the root of the checkout."""
