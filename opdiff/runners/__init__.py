"""A case's operands in, arrays out."""
