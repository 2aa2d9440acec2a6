"""A user's model, taken apart into equations that are cases."""
