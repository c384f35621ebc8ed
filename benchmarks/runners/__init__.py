"""A module with a `main` for each job, and the workers that some jobs start."""
