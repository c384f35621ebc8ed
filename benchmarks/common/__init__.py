"""What several jobs share: options, results, worker processes and ways to measure."""
