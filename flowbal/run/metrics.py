"""The figures of a step that the driver can work out itself."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from flowbal.evaluation.results import Summary
from flowbal.records import Group


class Stopwatch:
    def __init__(self, sampler_seconds: Callable[[], float]) -> None:
        self.sampler_seconds, self.sampler_started = sampler_seconds, sampler_seconds()
        self.now = asyncio.get_running_loop().time
        self.started = self.now()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = self.now()
        yield
        self.seconds[part] += self.now() - start

    def metrics(self, tokens: float) -> dict[str, float]:
        total = self.now() - self.started
        return {
            "time/step": total,
            "time/wait": total - sum(self.seconds.values()),  # for samplers and graders
            **{f"time/{part}": seconds for part, seconds in self.seconds.items()},
            "time/tokens_per_second": tokens / total,
            "idle/samplers": max(0.0, 1 - (self.sampler_seconds() - self.sampler_started) / total),
            "idle/learners": 1 - self.seconds["learn"] / total,
        }


def rollout_metrics(step: int, groups: Sequence[Group]) -> dict[str, float]:
    responses = [response for group in groups for response in group.responses]
    tokens = sum(len(response.tokens) for response in responses)
    sampled = {
        "response/tokens": tokens,
        "response/max_staleness": step - 1 - min(int(response.versions[0]) for response in responses),
    }
    if trajectories := [trajectory for group in groups for trajectory in group.trajectories]:
        return sampled | {
            "reward/mean": fmean(trajectory.solved for trajectory in trajectories),
            "reward/log_mean": fmean(trajectory.log_reward for trajectory in trajectories),
            "trajectory/count": len(trajectories),
            "trajectory/replayed_share": fmean(group.replayed for group in groups),
        }
    sources = Counter(group.context_source for group in groups if group.context_source)
    return sampled | {
        "reward/mean": fmean(response.reward for response in responses),
        "reward/mixed_share": fmean(len({response.reward for response in group.responses}) > 1 for group in groups),
        "response/mean_tokens": tokens / len(responses),
        "response/truncated_share": fmean(not response.finished for response in responses),
        # Minus the log-prob of a sampled token is an unbiased estimate, and covers responses that no pass sees.
        "policy/entropy": -sum(float(response.logprobs.sum()) for response in responses) / tokens,
        **{f"hindsight/{source}_share": count / len(groups) for source, count in sources.items()},
    }


def eval_metrics(summaries: dict[str, Summary]) -> dict[str, float]:
    metrics = {"eval/accuracy": fmean(summary.accuracy.mean for summary in summaries.values())}
    for name, summary in summaries.items():
        metrics[f"eval/{name}/accuracy"] = summary.accuracy.mean
        metrics[f"eval/{name}/mean_tokens"] = summary.mean_tokens
        metrics[f"eval/{name}/truncated_share"] = summary.truncated_share
        metrics |= {f"eval/{name}/pass@{k}": spread.mean for k, spread in summary.pass_at.items() if k > 1}
        metrics |= {f"eval/{name}/{figure}": value for figure, value in summary.steps.items()}
    return metrics
