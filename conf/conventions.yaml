# Differences that are by design. A bug never belongs here.
format_version: 1
known:
  - reason: XLA flushes subnormal inputs and results to zero on CPU and TPU.
    runner: ["jax:cpu:*", "jax:tpu:*"]
    cause: subnormal
    once: true
