"""`mode=lowering`: the StableHLO of each case, across hosts and JAX versions."""
