"""Local workers on a CPU are forked from one process, which imports their libraries while the driver starts.

`launch.py` starts `server.py`. For each worker Ray runs a stub, `setup_worker.py`, which asks it for a fork.
"""
