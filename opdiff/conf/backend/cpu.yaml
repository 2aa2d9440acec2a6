name: cpu
resource: CPU # What Ray reserves.
platform: cpu # What the framework opens.
chips: 1
accelerator_type: null
compile_threads: 1 # Each core has a worker of its own.
