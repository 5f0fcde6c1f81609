# 4 x 8 GPUs of 80 GB: the same training as on one node. Launch it from a folder that every node sees.
extends: 3-one-node.yaml
output_dir: runs/four-nodes
rollout: {workers: 16}
learner: {workers: 16}
cluster: {placement: separate, schedule_timeout_seconds: 900}  # time for a lost node to be replaced
