"""Each file has `OPS`, and may have `EXCLUDED` and `SAME_AS`. `docs/library.md` says how to add a line."""
