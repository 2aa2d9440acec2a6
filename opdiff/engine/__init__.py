"""Plans a job's cases, runs them on workers, and stores and reports their results."""
