# Every key of format 1. This file and the dump beside it never change.
format_version: 1
known:
  - reason: accepted
    action: accept
    op: [exp2, "!exp"]
    category: exp_trig
    variant: default
    dtype: float32
    shape: "4099"
    inputs: uniform
    transform: none
    runner: jax:cpu:jit
    baseline: torch:cpu:eager
    version: jax<0.12
    cause: accuracy
    blame: subject
    max_ulp: 64.9
    max_elements: 1473
    min_bits: 0
    case: exp2/default/float32/4099/uniform
    once: false
  - {reason: expected, action: expect_error, op: div, cause: crash, message: killed its process}
  - {reason: skipped, action: skip, op: rem}
