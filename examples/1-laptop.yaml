# No GPU: the quick start, with a sampler and two learner ranks as separate processes, as on a cluster.
extends: ../recipes/quickstart.yaml
output_dir: runs/laptop
steps: 5
learner: {workers: 2}
cluster: {device: cpu, placement: separate}
