"""Sweeps of every float32 bit pattern."""
