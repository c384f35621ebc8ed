"""Applies gradient checkpointing to a `While` loop together with its gradient loop."""
