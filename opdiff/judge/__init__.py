"""Arrays, a truth and a rule in; a verdict out. No framework and no I/O."""
