"""What every kind of case has in common, and the cases of the catalogue."""
