# FlowBalance with the options that trade exactness for speed.
extends: flowbalance.yaml
output_dir: runs/qwen3-8b/fast
method: {skip_equal_rewards: true}
rollout: {max_staleness: 1, kv_cache_dtype: fp8}
