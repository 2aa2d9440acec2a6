"""A user's model as cases: its capture, its dump and its replay."""
