# JAX on a TPU against PyTorch on a GPU, on GKE. Never deployed; docs/launch.md has the steps.
# Replace REGISTRY and TAG.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: opdiff
spec:
  entrypoint: >-
    until-finished opdiff cluster=attach cluster.wait=1800 backend=tpu baseline.backend=gpu
    out=/results/tpu-gpu
  # For a lost head: a new cluster goes on from the volume.
  backoffLimit: 2
  # Also ends a job whose pods never get their nodes.
  activeDeadlineSeconds: 43200
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      # Only the GPU image has PyTorch, so only that group offers CPUs.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext:
            fsGroup: 1000 # The image's user can then write to the volume.
          containers:
            - name: ray-head
              image: REGISTRY/opdiff-head:TAG
              resources:
                limits: {cpu: "2", memory: 12Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: opdiff-results}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-accelerator: nvidia-l4
            containers:
              - name: ray-worker
                image: REGISTRY/opdiff-gpu:TAG
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
      - groupName: tpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        numOfHosts: 1 # opdiff refuses a multi-host slice.
        rayStartParams: {num-cpus: "0"}
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
              cloud.google.com/gke-tpu-topology: 2x2
            containers:
              - name: ray-worker
                image: REGISTRY/opdiff-tpu:TAG
                resources:
                  limits: {cpu: "24", memory: 96Gi, google.com/tpu: "4"}
