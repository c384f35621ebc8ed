"""Implements `checkpointed` where the planner cannot see both the forward and backward pass."""
