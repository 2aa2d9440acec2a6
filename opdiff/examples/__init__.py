"""Models to try `model=` on."""
