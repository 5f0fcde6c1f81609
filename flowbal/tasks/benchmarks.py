"""The named benchmarks of the FlowBalance paper, and GSM8K."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Benchmark:
    name: str
    hub_id: str
    split: str  # the one to evaluate on
    subset: str | None = None
    samples: int = 1  # responses for each problem; the score is pass@samples


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("aime24", "HuggingFaceH4/aime_2024", "train", samples=16),
        Benchmark("aime25", "MathArena/aime_2025", "train"),
        Benchmark("hmmt25", "MathArena/hmmt_feb_2025", "train"),
        Benchmark("math500", "HuggingFaceH4/MATH-500", "test"),
        Benchmark("minerva", "math-ai/minervamath", "test"),
        Benchmark("olympiadbench", "math-ai/olympiadbench", "test"),
        Benchmark("gsm8k", "openai/gsm8k", "test", subset="main"),
    )
}


def find_benchmark(name: str) -> Benchmark | None:
    return BENCHMARKS.get(name.lower())
