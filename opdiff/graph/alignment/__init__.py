"""Which values of one program's trace are which of another's."""
