name: torch
path: eager
backend: null # Follows `backend`, but is the CPU beside a TPU.
model: null
