"""What a task does, as plain functions."""
