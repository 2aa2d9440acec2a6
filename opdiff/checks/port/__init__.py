"""Where a port departs from its original, and what would make the two agree."""
