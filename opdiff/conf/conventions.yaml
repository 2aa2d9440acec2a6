# Differences that are by design. A bug never belongs here.
# What is undefined for an op is still a fault of the line that relies on it, hence "!model".
format_version: 1
known:
  - reason: XLA flushes subnormal inputs and results to zero on CPU and TPU.
    runner: ["jax:cpu:*", "jax:tpu:*", "tf:cpu:*"]
    cause: subnormal
    once: true

  # docs/chips.md has the sources. A division or root of a narrower format is float32's, rounded again.
  - reason: JAX on a GPU divides float32 with div.full, which NVIDIA's PTX manual bounds by 2 ULP.
    op: div
    dtype: float32
    runner: &gpu ["jax:gpu:*", "tf:gpu:*"]
    cause: accuracy
    max_ulp: 2
    once: true
  - reason: JAX on a GPU takes float32 reciprocals with rcp.approx, which NVIDIA's PTX manual bounds by 1 ULP.
    op: reciprocal
    dtype: float32
    runner: *gpu
    cause: accuracy
    max_ulp: 1
    once: true
  - reason: JAX on a GPU takes float32 roots with sqrt.approx, which NVIDIA's PTX manual bounds by 2^-23.
    op: sqrt
    dtype: float32
    runner: *gpu
    cause: accuracy
    max_ulp: 2
    once: true
  - reason: JAX on a GPU divides and takes roots of narrower formats through its approximations for float32.
    op: &approximated [div, reciprocal, sqrt]
    dtype: &narrow [float16, bfloat16, "float8_*", "float4_*"]
    runner: *gpu
    cause: [accuracy, subnormal]
    max_ulp: 0.501
    once: true
  - reason: PyTorch's square root on a CPU is within 1 ULP, but not always the nearest value.
    op: sqrt
    category: model # A sweep reports it. In a model it would be a finding in every step of Adam.
    runner: torch:cpu:*
    cause: accuracy
    max_ulp: 1
    once: true
  - reason: A TPU's float32 root is approximate, within 3 ULP by the JAX project's accuracy tables.
    op: sqrt
    dtype: float32
    runner: jax:tpu:*
    cause: accuracy
    max_ulp: 3
    once: true
  - reason: A TPU's float32 reciprocal is approximate, within 1.5 ULP from v6e on by the JAX project's accuracy tables.
    op: reciprocal
    dtype: float32
    runner: jax:tpu:*
    cause: accuracy
    max_ulp: 1.5
    once: true
  - reason: A TPU divides float32 through its approximate reciprocal, whose 1.5 ULP become up to 3.5.
    op: div
    dtype: float32
    runner: jax:tpu:*
    cause: accuracy
    max_ulp: 3.5
    once: true
  - reason: A TPU's quotients and roots in narrower formats are within 1 ULP by the JAX project's accuracy tables.
    op: *approximated
    dtype: *narrow
    runner: jax:tpu:*
    cause: accuracy
    max_ulp: 1
    once: true
  - reason: A TPU's float64 is a pair of float32, with 49 bits and float32's range, by XLA's SplitF64ToF32.
    runner: jax:tpu:*
    message: right for a pair of float32
    once: true

  - reason: Without precision=, JAX on a GPU cuts float32 operands of dots and convolutions to TF32.
    op: &products [dot, "dot_*", "ragged_dot*", batch_matmul, conv, "conv_*", symmetric_product]
    category: "!model" # In a model, the line that it happens on is the answer.
    variant: &default_precision ["!precision_*", "!algorithm_*"]
    dtype: [float32, complex64]
    runner: ["jax:gpu:*", "jax:cpu:like_gpu"]
    cause: accuracy
    min_bits: 10
    once: true
  - reason: Without precision=, JAX on a TPU cuts float32 operands of dots and convolutions to bfloat16.
    op: *products
    category: "!model"
    variant: *default_precision
    dtype: [float32, complex64]
    runner: ["jax:tpu:*", "jax:cpu:like_tpu"]
    cause: accuracy
    min_bits: 7
    once: true
  - reason: Without precision=, attention on a GPU or TPU inherits the reduced precision of its dots.
    op: attention
    variant: *default_precision
    dtype: float32
    runner: ["jax:gpu:*", "jax:tpu:*", "jax:cpu:like_*"]
    cause: accuracy
    once: true
  - reason: PyTorch lets cuDNN cut the float32 operands of convolutions to TF32.
    op: [conv, "conv_*"]
    dtype: [float32, complex64]
    runner: torch:gpu:*
    category: "!model"
    cause: accuracy
    min_bits: 10
    once: true

  - reason: A cast that overflows float8_e4m3fn gives NaN in JAX and saturates in PyTorch.
    op: convert_element_type
    variant: to_float8_e4m3fn
    runner: jax:* # Between two PyTorch runners, this and the like are changes.
    cause: nan
    category: "!model"
    blame: neither
    once: true
  - reason: A cast of NaN or an out-of-range value to an integer is undefined. JAX saturates.
    op: convert_element_type
    variant: [to_int*, to_uint*]
    cause: value
    category: "!model"
    blame: neither
    once: true
  - reason: float8_e8m0fnu has no zero and no sign, so a cast of such values to it is undefined.
    op: convert_element_type
    variant: to_float8_e8m0fnu
    category: "!model"
    blame: neither
    once: true
  - reason: JAX casts only the real part of a complex value to bool.
    op: convert_element_type
    variant: to_bool
    runner: jax:*
    dtype: complex*
    category: "!model"
    blame: neither
    once: true
  - reason: reduce_precision flushes the narrow format's subnormals, and a cast there and back keeps them.
    op: reduce_precision
    runner: jax:*
    cause: accuracy
    category: "!model"
    blame: neither
    once: true
  - reason: JAX and PyTorch promote to different dtypes, and JAX narrows 64 bits unless x64 is on.
    category: promotion
    runner: jax:*
    cause: dtype
    blame: neither
    once: true

  - reason: An integer divided by zero is -1 in JAX, and raises in PyTorch.
    op: div
    inputs: zero_divisor
    runner: torch:*
    action: expect_error
    message: ZeroDivisionError
    once: true
  - reason: The remainder of an integer divided by zero is the dividend in JAX, and raises in PyTorch.
    op: rem
    inputs: zero_divisor
    runner: torch:*
    action: expect_error
    message: ZeroDivisionError
    once: true

  - reason: An integer division by zero is undefined. PyTorch on a GPU does not raise, and each side picks a value.
    op: [div, rem]
    inputs: [zero_divisor, overflowing_quotient]
    category: "!model"
    blame: neither
    once: true

  - reason: The derivative of abs at 0 does not exist. JAX gives 1 and PyTorch 0.
    op: abs
    runner: jax:*
    transform: &derivatives [jvp*, grad*]
    cause: accuracy
    category: "!model"
    blame: neither
    once: true
  - reason: At kinks, ties, poles and infinite inputs there is no derivative, and each framework picks a value.
    transform: *derivatives
    category: "!model"
    blame: neither
    once: true
  - reason: Within one jit, XLA fuses a multiply and an add, so a*a - b*b is not 0 where a equals b.
    op: difference_of_squares
    runner: ["jax:*", "tf:*"]
    cause: accuracy
    once: true
  - reason: torch.compile may fuse a multiply and an add, so a*a - b*b need not be 0 where a equals b.
    op: difference_of_squares
    runner: torch:*:compile
    cause: accuracy
    once: true
  - reason: Where a step of a chain overflows or underflows, a compiler's rewrite changes the result.
    category: chain
    blame: neither
    once: true

  - reason: These random numbers have no truth, so only another JAX runner can judge them.
    op: [random_gamma, rng_bit_generator]
    cause: unchecked
    message: no truth

  - reason: The catalogue has no PyTorch twin of these ops.
    category: "!model"
    cause: unchecked
    message: PyTorch has no twin
  - reason: PyTorch defines these calls otherwise, so only another runner of PyTorch can judge them.
    cause: unchecked
    message: its truth is JAX's meaning

  - reason: An approximate top-k leaves open where NaN ranks.
    op: approx_m??_k
    category: "!model"
    blame: neither
    once: true
  - reason: At poles of no one sign, at limits that do not exist and outside the domain, special functions are undefined.
    op: [polygamma, zeta, igamma, igammac, random_gamma_grad]
    cause: nan
    category: "!model"
    blame: neither
    once: true
