"""A port and its original as a case, and the original's trace in a dump."""
