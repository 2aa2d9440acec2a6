format_version: 1
known:
- op: sqrt
  variant: default
  dtype: complex64
  transform: none
  runner: jax:cpu:jit
  baseline: torch:cpu:eager
  cause: nan
  blame: subject
  max_elements: 4
  case: sqrt/default/complex64/7/special
  reason: 'Accepted as measured: at inf+nanj -> nan+nanj, should be inf+nanj'
- op: reduce_max
  variant: default
  dtype: float32
  transform: none
  runner: jax:cpu:jit
  baseline: torch:cpu:eager
  cause: nan
  blame: subject
  max_elements: 5
  case: reduce_max/default/float32/4099/structured
  reason: 'Accepted as measured: at 4099 values, one NaN at 4098 -> 3.49459052, should be nan'
- op: exp2
  variant: default
  dtype: float32
  transform: none
  runner: jax:cpu:jit
  baseline: torch:cpu:eager
  cause: accuracy
  blame: subject
  max_ulp: 53.45
  max_elements: 23
  case: exp2/default/float32/7/uniform
  reason: 'Accepted as measured: 53.4 ULP at -96.1923294 -> 1.10464292e-29, should be 1.10464694e-29'
- op: sqrt
  variant: default
  dtype: complex64
  transform: none
  runner: jax:cpu:jit
  baseline: torch:cpu:eager
  cause: zero_sign
  blame: subject
  max_elements: 24
  case: sqrt/default/complex64/7/special
  reason: 'Accepted as measured: at -0.5-0.0j -> 0.0+0.707106769j, should be 0.0-0.707106781j'
