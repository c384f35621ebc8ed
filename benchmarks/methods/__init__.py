"""The ways of computing a gradient that are compared."""
