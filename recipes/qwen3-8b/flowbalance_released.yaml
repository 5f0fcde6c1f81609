# FlowBalance as in its authors' code, the form behind their published results.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/flowbalance_released
model: {name: Qwen/Qwen3-8B}
method: {name: flowbalance, teacher_refresh_steps: 0, cells: context, without_context: mask}
hindsight: {context: success}
learner: {recompute_old: true}
