"""The work behind the `memsaver` command: loading a model, `sweep` and `max-batch`."""
