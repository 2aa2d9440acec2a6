name: gpu
resource: GPU # What Ray reserves.
platform: gpu # What the framework opens.
chips: 1
accelerator_type: null
compile_threads: null # One for each core of the node.
