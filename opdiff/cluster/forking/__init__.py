"""Local workers on a CPU are forked from one process, which imports their libraries while the driver starts.

Ray runs `stub.py` in place of Python. It hands Ray's command to `server.py`, which `launch.py` has started.
"""
