"""What a primitive should give, computed with NumPy from its name and parameters."""
