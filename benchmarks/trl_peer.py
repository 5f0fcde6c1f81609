"""TRL's side of benchmarks/step.py. Run with no argument, it checks that TRL and flowbal compute one gradient."""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common import RESPONSES
from flowbal.model.files import find_model
from tests.support.rewards import coin


def make_trainer(model, folder, device, tokens, steps, questions, responses, attention, dtype="bfloat16", **settings):
    stop_ids = list(find_model(model).stop_ids)
    sampling = {"stop_token_ids": stop_ids} if settings.get("use_vllm") else {"eos_token_id": stop_ids}
    config = GRPOConfig(
        folder,
        model_init_kwargs={"dtype": dtype, "attn_implementation": attention, "use_kernels": False},
        use_cpu=device == "cpu",
        bf16=False,  # the weights are in that type already, and autocast would only add casts
        max_steps=steps,
        num_generations=RESPONSES,
        max_completion_length=tokens,
        generation_kwargs=sampling,
        gradient_accumulation_steps=responses // settings["per_device_train_batch_size"],
        epsilon_high=0.28,
        disable_dropout=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **{"gradient_checkpointing": False} | settings,
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions])
    batches = []

    def reward(completions, completion_ids, prompts, **_):
        rewards = [coin(completion[0]["content"], None) for completion in completions]
        batches.append(list(zip(prompts, completion_ids, rewards, strict=True)))
        return rewards

    return GRPOTrainer(model, reward, config, data), batches


def run(job):
    if job.get("use_vllm"):
        job["vllm_max_model_length"] = job["tokens"] + 256
    if job.get("use_vllm") and job["device"] == "cpu":  # through the plugin, to try this side without a GPU
        from trl.generation import vllm_generation

        on_cpu = {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": 1 << 30}
        vllm_generation.LLM = functools.partial(vllm_generation.LLM, **on_cpu)
        job |= {"vllm_enable_sleep_mode": False, "vllm_gpu_memory_utilization": 0.1}
    trainer, batches = make_trainer(**job)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            if job["device"] == "cuda":
                torch.cuda.synchronize()
            row = {
                "time/step": time.perf_counter() - self.start,
                "response/tokens": sum(len(r[1]) for r in batches[-1]),
            }
            with (Path(job["folder"]) / "metrics.jsonl").open("a") as file:
                print(json.dumps(row), file=file)

    trainer.add_callback(Clock())
    trainer.train()


def check_same_gradient():
    """On the responses that TRL samples from a tiny float32 model."""
    from benchmarks.common import get_model
    from flowbal.records import Group, Problem, Response
    from flowbal.tasks.prompts import Prompter
    from tests.learner.harness import make_recipe, relative_error, saved, take_step
    from tests.support.ranks import Ranks

    model, theirs = get_model("tiny", stop_share=0.05), {}

    class Grab(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 8, "max_grad_norm": 0, "dtype": "float32"}
        trainer, batches = make_trainer(model, folder, "cpu", 24, 1, ["a", "b c", "d", "e?"], 32, "sdpa", **settings)
        trainer.add_callback(Grab())
        trainer.train()
    prompter, groups = Prompter(find_model(model), thinking=True), []
    for index, start in enumerate(range(0, 32, RESPONSES)):
        rows = batches[0][start : start + RESPONSES]
        problem = Problem("", rows[0][0][0]["content"], "")
        sampled = [(np.array(ids, np.int32), reward) for _, ids, reward in rows]
        responses = [
            Response(ids, np.zeros(len(ids), np.float32), 0 * ids, True, "", reward) for ids, reward in sampled
        ]
        groups.append(Group(index, problem, prompter.prompts([problem])[0], responses))
    ranks = Ranks(1)
    ranks.start(make_recipe(model, "grpo", "rollout.temperature=1"))
    take_step(ranks, 1, groups)
    error = relative_error(saved(ranks, "exp_avg"), theirs)
    ranks.close()
    assert error < 1e-3, error  # TRL adds 1e-4 to the rewards' deviation, where the paper adds 1e-6
    print(f"the gradients differ by {error:.1e} of their norm")


if __name__ == "__main__":
    run(json.loads(sys.argv[1])) if sys.argv[1:] else check_same_gradient()
