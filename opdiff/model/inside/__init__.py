"""`shard_map` and Pallas kernels as ordinary equations, which can be walked and widened."""
