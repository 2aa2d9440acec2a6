"""Hydra configuration, installed as `opdiff.conf`."""
