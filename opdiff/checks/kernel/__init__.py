"""Whether one op's results are right for the operands that it got."""
