# For the paper's own problems: data.train=step_6.json 'eval.data=[step_6.json]'
extends: for_blocksworld.yaml
output_dir: runs/for-blocksworld-6-step-8b
data: {train: {subset: 6-step}}
eval: {data: [{source: blocksworld, subset: 6-step}], responses_per_prompt: 40}
