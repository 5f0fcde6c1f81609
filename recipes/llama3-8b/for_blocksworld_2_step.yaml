# For the paper's own problems: data.train=step_2.json 'eval.data=[step_2.json]'
extends: for_blocksworld.yaml
output_dir: runs/for-blocksworld-2-step-8b
data: {train: {subset: 2-step}}
eval: {data: [{source: blocksworld, subset: 2-step}], responses_per_prompt: 8}
