"""The driver: it runs the jobs of a command, merges their shards and writes their reports."""
