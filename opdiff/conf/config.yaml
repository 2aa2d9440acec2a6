# docs/settings.md describes each key.
defaults:
  - _self_
  - mode: compare
  - backend: cpu
  - baseline: torch
  - suite: quick
  - cluster: local

framework: null # jax, but torch for a model with path=compile.
path: null # jit for JAX, and eager for PyTorch.

ops: null
categories: null
variants: null
dtypes: null
shapes: null
inputs: null
transforms: null
cases: null
seed: 42
plugins: null
model: null
batch_axes: null
causal_axes: null
trust_programs: false

out: output
dump_dir: ${out}/dumps
report_dir: ${out}/reports
from_dumps: ${out}/dumps
cache_dir: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/opdiff

known: null
accept: null
fail_on: never

tolerance:
  ulp32: 16
  ulp16: 3
  ulp8: 1

lowering:
  dir: ${out}/lowerings
  targets: [cpu, cuda, rocm, tpu]
  tpu: null
  gpu: null
  constant_bytes: 1024

screen: host
investigate: 60
timeout: 120

limits:
  cases: 1_000_000
  case_bytes: 134_217_728 # 128 MiB
  model_bytes: null # The memory of the node.
  cache_bytes: 2_147_483_648 # 2 GiB

cluster:
  address: null
  workers: null
  wait: 0
  retries: 3
