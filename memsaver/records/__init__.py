"""What a plan records, and its file. Named apart from the function `memsaver.plan`."""
