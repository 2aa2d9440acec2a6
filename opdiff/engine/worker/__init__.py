"""A worker process, and the tasks that it runs."""
