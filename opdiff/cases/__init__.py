"""Dtypes as data, the case, and the input families."""
