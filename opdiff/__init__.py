"""Find which operator gives a different number, which side is wrong, and on what input."""

__version__ = "0.1.0"
