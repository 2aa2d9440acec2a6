"""Two programs that should agree, matched by their values in float64. `docs/ports.md` has the method."""
