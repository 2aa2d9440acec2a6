import os

# JAX fixes its devices once per process, so this comes before any test module imports it.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
