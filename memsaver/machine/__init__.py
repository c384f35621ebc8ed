"""Describes a step and the machine that runs it: op costs, devices, runtimes and split rules."""
