"""Packing, attention and the head, against one sequence at a time (pitfalls 13 and 17)."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from flowbal.errors import InputError
from flowbal.learner import head
from flowbal.learner.memory import choose_budget
from flowbal.learner.packing import Batch, Bundle, schedule
from flowbal.learner.scorer import Scorer
from flowbal.model import attention
from flowbal.model.files import find_model
from flowbal.model.forest import Forest
from flowbal.model.loading import load_model
from flowbal.recipe.schema import Learner
from tests.support import tiny

CPU = torch.device("cpu")
layouts = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=4)), min_size=1, max_size=4
)


def make_bundles(layout, seed=0, vocabulary=80):
    random = np.random.default_rng(seed)
    return [
        Bundle(
            random.integers(0, vocabulary, prefix),
            {(g, i): random.integers(0, vocabulary, n) for i, n in enumerate(lengths)},
        )
        for g, (prefix, lengths) in enumerate(layout)
    ]


def score(scorer, bundles, device=CPU):
    batch = Batch(bundles, device)
    with torch.no_grad():
        return batch.by_key(scorer(batch).logprobs[:, 0].cpu())


def assert_packed_equals_plain(scorer, model, bundles, device=CPU, tolerance=2e-5):
    packed = score(scorer, bundles, device)
    for bundle in bundles:
        for key, tokens in bundle.continuations.items():
            logits = model(torch.tensor([[*bundle.prefix, *tokens]])).logits[0, len(bundle.prefix) - 1 : -1]
            expected = (logits / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
            torch.testing.assert_close(packed[key], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kept_keys", [0, 25, 128])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_packed_equals_one_by_one(tiny_models, monkeypatch, family, kept_keys):
    monkeypatch.setattr(attention, "MAX_KEPT_KEYS", kept_keys)
    monkeypatch.setattr(attention, "TILE", 8)
    model = load_model(tiny_models[family], "float32")
    scorer = Scorer(model, 0.7, compile=False)

    @settings(max_examples=10)
    @given(layouts, st.sampled_from([1, 2, 80]))  # with few tokens to choose from, sequences begin alike
    def check(layout, vocabulary):
        assert_packed_equals_plain(scorer, model, make_bundles(layout, vocabulary=vocabulary))

    check()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12))
def test_a_forest_holds_each_beginning_once(sequences):
    forest = Forest([np.array(sequence, np.int32) for sequence in sequences])
    beginnings = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert len({place for path in forest.paths for place in path}) == len(beginnings)
    for sequence, path in zip(sequences, forest.paths, strict=True):
        seen = [place for place in range(path[-1] + 1) if forest.reach[place] > path[-1]]
        assert (forest.tokens[seen].tolist(), forest.positions[seen].tolist()) == (sequence, [*range(len(sequence))])
    # What the variable-length kernel relies on: the branches' own tokens fill the row in order.
    assert np.concatenate([path[-added:] for path, added in forest.branches]).tolist() == [*range(len(forest.tokens))]


@pytest.mark.parametrize("kept_keys", [0, 128])
def test_shared_tokens_collect_the_gradient_of_all_that_follow(tiny_model, monkeypatch, kept_keys):
    monkeypatch.setattr(attention, "MAX_KEPT_KEYS", kept_keys)
    model = load_model(tiny_model, "float32")
    scorer, bundles = Scorer(model, 1.0, compile=False), make_bundles([(70, [9, 30, 2]), (3, [5, 5])], vocabulary=2)
    gradients = []
    for batches in ([bundles], [[Bundle(b.prefix, {k: t})] for b in bundles for k, t in b.continuations.items()]):
        packed = [Batch(batch, CPU) for batch in batches]
        total = sum(values.sum() for batch in packed for values in batch.by_key(scorer(batch).logprobs).values())
        gradients.append(torch.autograd.grad(total, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def attend_by_the_kernels_contract(query, key, value, query_starts, key_starts, most_queries, most_keys, **_):
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert 0 < b - a <= most_queries
        assert d - c <= most_keys
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - (b - a))
        parts = (part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d]))
        outputs.append(F.scaled_dot_product_attention(*parts, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize(("prompt", "recomputes"), [(2, False), (90, True)])
def test_the_branches_for_a_gpus_kernel_give_what_the_tiles_give(monkeypatch, prompt, recomputes):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", attend_by_the_kernels_contract)
    monkeypatch.setattr(attention, "MIN_PART_KEYS", 1)
    forest = Batch(make_bundles([(prompt, [9] * 12), (3, [5, 40])]), CPU).attention.forest
    inputs = [torch.randn(len(forest.tokens), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    branches, tiles = attention._Branches(forest, inputs[0]), attention._Tiles(forest, inputs[0], 2)
    assert (branches.recomputes, len(branches.parts) > 1) == (recomputes, recomputes)
    outputs = [plan.attend(*inputs) for plan in (branches, tiles)]
    torch.testing.assert_close(*([own, *torch.autograd.grad(own.square().sum(), inputs)] for own in outputs))


@pytest.mark.gpu
def test_variable_length_attention_equals_one_by_one(tiny_model):
    scorer = Scorer(load_model(tiny_model, "bfloat16"), 0.7, compile=True).cuda()
    for layout in ([(200, [1, 300, 17]), (1, [150])], [(900, [4] * 60)]):
        assert_packed_equals_plain(
            scorer, tiny.load(tiny_model), make_bundles(layout), torch.device("cuda"), tolerance=0.1
        )


def test_a_neighbour_changes_nothing_and_dropout_is_off(tiny_model):
    scorer, bundles = (
        Scorer(load_model(tiny_model, "float32"), 1.0, compile=False),
        make_bundles([(5, [9, 9]), (4, [6])]),
    )
    before = score(scorer, bundles)
    bundles[0].continuations[0, 0][:] = 7
    after = score(scorer.train(), bundles)
    assert [torch.equal(before[key], after[key]) for key in before] == [False, True, True]


@pytest.mark.parametrize("top_k", [0, 5, 500])
def test_the_chunked_head_has_the_plain_gradient(monkeypatch, top_k):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * 50)
    monkeypatch.setattr(head, "CPU_CACHE_LOGITS", 3 * 50)
    torch.manual_seed(0)
    weight, hidden = torch.nn.Parameter(torch.randn(50, 8)), torch.randn(75, 8, requires_grad=True)
    logprobs, ids = head.LogProbHead(weight, 0.7, compile=False)(hidden, torch.randint(50, (75, 1)), top_k)
    expected, upstream = (hidden @ weight.T / 0.7).log_softmax(-1), torch.randn_like(logprobs)
    assert torch.equal(ids[:, 1:], expected.topk(min(top_k, 50)).indices)
    ours = torch.autograd.grad(logprobs, [hidden, weight], upstream)
    plain = torch.autograd.grad(expected.gather(1, ids), [hidden, weight], upstream)
    torch.testing.assert_close((logprobs, *ours), (expected.gather(1, ids), *plain), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("top_k", [0, 4])
def test_memory_does_not_grow_with_length_times_vocabulary(top_k):
    vocabulary, peaks = 8192, []
    module = head.LogProbHead(torch.nn.Parameter(torch.randn(vocabulary, 4)), 1.0, compile=False)
    for length in (16384, 32768):
        hidden = torch.randn(length, 4, requires_grad=True)
        with profile(profile_memory=True) as recorded:
            module(hidden, torch.zeros(length, 1, dtype=torch.long), top_k)[0].sum().backward()
        peaks.append(peak_bytes(recorded))
    assert peaks[1] < 1.05 * peaks[0] < 32768 * vocabulary * 4 / 1.5


def peak_bytes(recorded):
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.long
def test_a_whole_pass_on_32k_tokens_holds_neither_all_logits_nor_all_attention_scores(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 1, "vocab_size": 16384}
    folder = tiny.make_model(tmp_path, num_attention_heads=1, num_key_value_heads=1, **sizes)
    scorer, batch = Scorer(load_model(folder, "float32"), 1.0, False), Batch(make_bundles([(9, [32768])]), CPU)
    with profile(profile_memory=True) as recorded:
        scorer(batch).logprobs.sum().backward()
    assert peak_bytes(recorded) < 32768 * 16384 * 4 / 3


@given(layouts, st.integers(1, 5), st.integers(1, 200))
def test_a_schedule_has_each_continuation_once_within_the_budget(tiny_model, layout, ranks, budget):
    bundles = make_bundles(layout)
    rounds = schedule(bundles, ranks, budget, find_model(str(tiny_model)).shape)
    batches = [batch for shares in rounds for batch in shares]
    keys = [key for batch in batches for bundle in batch for key in bundle.continuations]
    assert sorted(keys) == [key for bundle in bundles for key in bundle.continuations]
    assert all(len(shares) == ranks and shares[0] for shares in rounds)
    for batch in batches:
        assert sum(bundle.tokens for bundle in batch) <= budget or [len(b.continuations) for b in batch] == [1]


def test_ranks_are_balanced_by_flop(tiny_model):
    shape, random = find_model(str(tiny_model)).shape, np.random.default_rng(0)
    layout = [(150, random.lognormal(8, 0.7, 8).clip(1, 8192).astype(int)) for _ in range(128)]
    rounds = schedule(make_bundles(layout), 8, 16384, shape)
    costs = np.array([[sum(bundle.flop(shape) for bundle in batch) for batch in shares] for shares in rounds])
    assert costs.mean(1).sum() / costs.max(1).sum() > 0.95


@pytest.mark.parametrize(("free", "recompute", "tokens"), [(20, 27, 10000), (45, 6, 10000), (120, 0, 22000)])
def test_the_budget_recomputes_only_what_memory_demands(free, recompute, tokens):
    def peak(tokens, recompute_layers):
        used = 9e9 + tokens * 1.2e5 * min(36, 37 - recompute_layers)
        assert used <= free * 1e9, "the probe tried a pass that does not fit"
        return used

    budget = choose_budget(Learner(), 36, 10000, "cuda", free * 1e9, peak)
    assert (budget.recompute_layers, budget.training_tokens) == (
        pytest.approx(recompute, abs=2),
        pytest.approx(tokens, rel=0.1),
    )
    assert peak(budget.training_tokens, budget.recompute_layers) <= free * 1e9


def test_a_micro_batch_does_not_outgrow_memory_that_rises_faster_than_its_tokens():
    budget = choose_budget(Learner(), 1, 100, "cuda", 8192, lambda tokens, _: tokens + 50 * (tokens > 5000))
    assert 7000 < budget.training_tokens <= 8192 - 50


def test_a_sequence_that_cannot_fit_is_refused_at_the_start():
    with pytest.raises(InputError, match=r"10,000 tokens needs 9\.3 GiB.*learner\.zero_stage"):
        choose_budget(Learner(), 36, 10000, "cuda", 5e9, lambda *_: 1e10)
