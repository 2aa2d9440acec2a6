"""Where tasks run: the only importer of Ray."""
