# @package _global_
mode: jax-only
dump: true
