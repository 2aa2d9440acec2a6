"""One module per op family. Each has `OPS`, and may have `EXCLUDED`."""
