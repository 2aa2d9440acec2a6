"""What goes wrong in a model's run as a whole, each traced back to a line or an argument."""
