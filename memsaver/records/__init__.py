"""The data that a plan records, and the file that it is saved in."""
