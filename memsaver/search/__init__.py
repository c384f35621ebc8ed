"""The searches for transformations and schedules. They work on the core graph alone."""
