"""The models that are measured, and their sizes."""
