"""Each library with memsaver, at the version in benchmarks/requirements-torch.txt."""
