"""The front end for PyTorch: the ATen ops of one call as a graph. Import it only for such a program."""
