"""From settings to jobs, their cases, their batches and their workers."""
