"""An op under differentiation or `vmap` is another op, made from its record."""
