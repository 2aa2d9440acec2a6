# A Ray cluster of Google Cloud VMs, whose GPU and TPU nodes exist only while a run needs them.
# Never deployed; docs/launch.md has the steps. Replace PROJECT. After `ray up`, run on the head:
#   until-finished opdiff cluster=attach cluster.address=auto cluster.wait=1800 backend=tpu baseline.backend=gpu out=/results/tpu-gpu
cluster_name: opdiff
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # Only the GPU nodes have PyTorch, so only they offer CPUs.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 50
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
        # Made beforehand, and left by `ray down`.
        - source: projects/PROJECT/zones/us-central1-a/disks/opdiff-results
          deviceName: opdiff-results
          autoDelete: false
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    worker_setup_commands: [~/checkout/launch/gcp-node.sh gpu]
    node_config:
      machineType: g2-standard-8 # With one L4.
      scheduling:
        onHostMaintenance: TERMINATE # A VM with a GPU cannot migrate.
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 150
            # CUDA 13 needs driver 580 or later.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  tpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 0, TPU: 4}
    worker_setup_commands: [~/checkout/launch/gcp-node.sh tpu]
    node_config:
      acceleratorType: v5litepod-4 # One host: opdiff refuses a multi-host slice.
      runtimeVersion: v2-alpha-tpuv5-lite

# The head passes its copy on to the workers, so every node has the same source.
file_mounts:
  ~/checkout/pyproject.toml: pyproject.toml
  ~/checkout/README.md: README.md
  ~/checkout/opdiff: opdiff
  ~/checkout/launch: launch
rsync_exclude: ["**/__pycache__"]

# Left out, these would be Ray's defaults, which install a nightly Ray for Python 3.7.
setup_commands: []
worker_setup_commands: []
head_setup_commands: [~/checkout/launch/gcp-node.sh head]

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
