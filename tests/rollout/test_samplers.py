"""One contract, held by the embedded sampler and by real vLLM (pitfalls 1, 2, 4 to 8 and 14)."""

import asyncio
import os
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from flowbal.model.files import find_model
from flowbal.model.loading import adapter_layers, add_adapter, switched_off
from flowbal.records import Limits, Request, Sampling
from flowbal.rollout.embedded import EmbeddedEngine
from flowbal.rollout.worker import Sampler
from flowbal.sync.service import WeightSync
from flowbal.sync.transport import Sender
from tests.support import tiny

PROMPT = np.arange(5, 75, dtype=np.int32)  # long enough to fill blocks of a prefix cache
WARM = Sampling(max_tokens=24, temperature=0.7)


class Bench:
    """A sampler, and a plain model that plays the learner."""

    def __init__(self, folder, engine, device):
        self.runner, self.model, self.version = asyncio.Runner(), tiny.load(folder).to(device), 0
        self.weights = dict(self.model.requires_grad_(False).named_parameters())
        recipe = tiny.recipe(
            folder, "unused", f"rollout={{engine: {engine}, max_sequences: 64, gpu_memory_share: 0.2}}"
        )
        self.sampler = Sampler(recipe, find_model(str(folder)), Limits(80, 0, 400, 512), device, shared=True)
        self.sync = WeightSync([self], "float32", lora=False, tensor_parallel=1)
        self.run(self.sampler.start())
        self.connect(self.weights)

    def connect(self, names):
        shapes = {name: tuple(self.weights[name].shape) for name in names}
        # Buckets so small that the parts of a fused layer arrive in different ones.
        self.sender = Sender(shapes, self.weights.__getitem__, torch.float32, self.model.device, bucket_bytes=20_000)
        self.run(self.sync.share([self.sampler], [[0]]))

    async def send(self, action, *arguments):
        return getattr(self.sender, action)(*arguments)

    async def update(self):
        """Changes every tensor."""
        self.version += 1
        torch.manual_seed(self.version)
        for weight in self.weights.values():
            weight.mul_(0.95).add_(0.025 * torch.randn_like(weight) + 0.05 * (weight.ndim == 1))
        await self.sync.publish([self.sampler], self.version)

    def run(self, coroutine):
        return self.runner.run(coroutine)

    def sample(self, seeds=range(8), sampling=WARM, prompt=PROMPT):
        return self.run(self.sampler.sample([Request(prompt, sampling, seed) for seed in seeds]))

    def distributions(self, tokens, temperature=0.7, prompt=PROMPT):
        logits = self.model(torch.tensor([[*prompt, *tokens]], device=self.model.device)).logits[0, len(prompt) - 1 :]
        return (logits / temperature).log_softmax(-1).cpu()

    def errors(self, response, prompt=PROMPT):
        expected = self.distributions(response.tokens, prompt=prompt)[range(len(response.tokens)), response.tokens]
        return np.abs(expected.numpy() - response.logprobs)

    def assert_current(self, responses):
        assert max(self.errors(response).max() for response in responses) < 1e-3
        assert {version for response in responses for version in response.versions} == {self.version}


@pytest.fixture(
    scope="module",
    params=[
        ("embedded", "qwen3", "cpu"),
        ("embedded", "llama", "cpu"),
        ("vllm", "qwen3", "cpu"),
        pytest.param(("vllm", "qwen2", "cpu"), marks=pytest.mark.long),
        pytest.param(("vllm", "qwen3", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def bench(request, tiny_models):
    engine, family, device = request.param
    if engine == "vllm" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("a process can hold vLLM for one platform only")
    on_cpu = {"VLLM_TORCHCPU": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    with patch.dict(os.environ, on_cpu if device == "cpu" else {}, VLLM_WORKER_MULTIPROC_METHOD="spawn"):
        started = Bench(tiny_models[family], engine, device)
    started.run(started.update())
    yield started
    if engine == "vllm":
        started.sampler.engine.engine.shutdown()
    started.runner.close()


def test_logprobs_are_the_models_at_the_temperature(bench):
    bench.assert_current(bench.sample())


def test_prompts_of_any_length_share_a_batch(bench):
    prompts = [PROMPT[:1], PROMPT[:2], PROMPT[::-1].copy(), PROMPT, PROMPT[:40], PROMPT]
    responses = bench.run(
        bench.sampler.sample([Request(p, Sampling(5 + 9 * i, 0.7), i) for i, p in enumerate(prompts)])
    )
    assert max(bench.errors(*pair).max() for pair in zip(responses, prompts, strict=True)) < 1e-3


def test_given_continuations_are_scored_beside_sampling(bench):
    given = [np.array(tokens, np.int32) for tokens in ([7], [7, 8, 9], [7, 8, 10], [tiny.END, 5], range(5, 60))]
    pairs = [(prompt, tokens) for prompt in (PROMPT, PROMPT[:65], PROMPT[:1]) for tokens in given]
    requests = [Request(prompt, Sampling(len(tokens)), 0, continuation=tokens) for prompt, tokens in pairs]
    for _ in range(2):  # the second time, vLLM has the continuations in its prefix cache
        sampled, *scored = bench.run(bench.sampler.sample([Request(PROMPT, WARM, 0), *requests]))
        bench.assert_current([sampled])
        for (prompt, tokens), response in zip(pairs, scored, strict=True):
            expected = bench.distributions(tokens, 1.0, prompt)[range(len(tokens)), tokens]
            assert response.tokens.tolist() == tokens.tolist()
            np.testing.assert_allclose(response.logprobs, expected, atol=1e-3)


def test_a_request_may_bring_end_tokens_of_its_own(bench):
    ends = frozenset(range(20, 50))
    for response in bench.sample(sampling=Sampling(200, 2.0, stop_ids=ends)):
        assert response.finished
        assert not ends & set(response.tokens[:-1].tolist())


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_packed_bfloat16_layers_follow_updates_of_weights_and_adapter(tiny_models, family):
    files = find_model(str(tiny_models[family]))
    recipe = tiny.recipe(files.folder, "unused", "model={dtype: bfloat16, lora: {rank: 4}}")
    engine, model = EmbeddedEngine(recipe, files, (), "cpu"), tiny.load(files.folder)
    add_adapter(model, recipe.model.lora)
    torch.manual_seed(0)
    weights = [(name, w.data.add_(0.05 * torch.randn_like(w)).bfloat16()) for name, w in model.named_parameters()]
    for name, values in weights:
        engine.sync_load([(name, values)])
        values.zero_()  # as the sender does, by using its buffer again

    async def score(reference):
        request = Request(PROMPT[:40], Sampling(30), 0, continuation=PROMPT[40:], reference=reference)
        return (await engine.generate([request])[0]).logprobs

    for reference in (False, True):
        with torch.no_grad(), switched_off(adapter_layers(model) if reference else ()):
            expected = model(torch.tensor(PROMPT[None]).long()).logits[0, 39:-1].log_softmax(-1)[range(30), PROMPT[40:]]
        np.testing.assert_allclose(asyncio.run(score(reference)), expected, atol=0.06)


def test_every_declared_end_token_finishes_a_response_and_is_kept(bench):
    responses = bench.sample(range(64), Sampling(max_tokens=40, temperature=2.0))
    for response in responses:
        assert not {tiny.END, tiny.STOP} & set(response.tokens[:-1].tolist())
        assert response.finished == (response.tokens[-1] in (tiny.END, tiny.STOP))
        assert response.finished or len(response.tokens) == 40
        assert len(response.tokens) == len(response.logprobs) == len(response.versions)
        assert "<" not in response.text
    assert {int(r.tokens[-1]) for r in responses if r.finished} == {tiny.END, tiny.STOP}
    assert not all(response.finished for response in responses)


def test_ids_are_kept_as_sampled_even_if_their_text_splits_otherwise(bench):
    responses = bench.sample(range(64), Sampling(max_tokens=40, temperature=0.7))
    encode = bench.sampler.prompter.encode
    odd = [response for response in responses if encode([response.text])[0].tolist() != response.tokens.tolist()]
    bench.assert_current(odd)


def test_seeds_differ_and_repeat_alone_or_together(bench):
    together = [response.tokens.tolist() for response in bench.sample()]
    assert len(set(map(tuple, together))) == 8
    assert bench.sample([5])[0].tokens.tolist() == together[5]


def test_draws_follow_the_model_whatever_its_generation_config_says(bench):
    counts = Counter(int(r.tokens[0]) for r in bench.sample(range(600), Sampling(1, 2.0), PROMPT[:3]))
    expected = bench.distributions([], 2.0, PROMPT[:3])[0].double().softmax(-1).numpy() * 600
    assert chisquare([counts[token] for token in range(len(expected))], expected).pvalue > 0.001


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(0, 1, 0), (1, 1, 3), (1, 0.15, 0), (1, 0.5, 6)])
def test_evaluation_can_cut_the_tail(bench, temperature, top_p, top_k):
    top = bench.distributions([], 1.0, PROMPT[:3])[0].exp().topk(top_k or (80 if temperature else 1))
    shares = top.values / (top.values.sum() if top_k else 1)
    allowed = set(top.indices[shares.cumsum(0) - shares < top_p].tolist())
    drawn = {int(r.tokens[0]) for r in bench.sample(range(100), Sampling(1, temperature, top_p, top_k), PROMPT[:3])}
    assert drawn == allowed


def test_a_repeated_prompt_follows_each_update(bench):
    for _ in range(2):
        bench.sample()
        bench.run(bench.update())
        bench.assert_current(bench.sample())


def test_waking_brings_the_newest_weights(bench):
    bench.sample()
    bench.run(bench.sampler.pause(sleep=True))
    bench.run(bench.update())
    bench.assert_current(bench.sample())


def test_responses_continue_across_updates(bench):
    async def sample_through_updates():
        requests = [Request(PROMPT, Sampling(300, 0.7), seed) for seed in range(16)]
        task = asyncio.ensure_future(bench.sampler.sample(requests))
        for _ in range(3):
            await asyncio.sleep(0.04)
            weights[bench.version] = {name: weight.clone() for name, weight in bench.weights.items()}
            await bench.update()
        return await task

    weights = {}
    responses = bench.run(sample_through_updates())
    weights[bench.version] = {name: weight.clone() for name, weight in bench.weights.items()}
    assert any(len(set(response.versions)) > 1 for response in responses)
    for version, state in weights.items():
        bench.model.load_state_dict(state, strict=False)
        for response in responses:
            assert bench.errors(response)[response.versions == version].max(initial=0) < 1e-3
            assert (np.diff(response.versions) >= 0).all()
            assert response.finished or len(response.tokens) == 300


def test_a_missed_weight_is_an_error(bench):
    bench.connect(name for name in bench.weights if name != "model.norm.weight")
    with pytest.raises(Exception, match=r"model\.norm\.weight"):
        bench.run(bench.update())
