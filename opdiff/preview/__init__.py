"""What a chip's dots and convolutions would do to a model, found on a CPU."""
