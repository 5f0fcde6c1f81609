"""One learner rank, as the driver sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from flowbal.learner.engine import Engine, join_ranks
from flowbal.learner.probe import matrix_rate, probe
from flowbal.learner.scorer import METHOD_HEAD, Scorer
from flowbal.learner.state import load_state, save_state, shape_of, whole
from flowbal.learner.step import Setup, Step
from flowbal.learner.views import Views
from flowbal.methods import build_method
from flowbal.model.files import ModelFiles
from flowbal.model.loading import adapter_file_name, add_adapter, load_model
from flowbal.recipe.schema import Recipe
from flowbal.records import Group, Limits
from flowbal.sync.stores import host_store, join_store
from flowbal.sync.transport import Sender


class Learner:
    def __init__(self, recipe: Recipe, files: ModelFiles, rank: int, device: str) -> None:
        self.recipe, self.files, self.rank, self.device = recipe, files, rank, torch.device(device)
        self.method = build_method(recipe.method)
        self.step: Step | None = None
        self.profiler: torch.profiler.profile | None = None
        self.stores: list[dist.Store] = []

    def host_store(self, place: str) -> str:
        store, address = host_store(place)
        self.stores.append(store)
        return address

    def start(self, store: str, limits: Limits, shared: bool, checkpoint: Path | None) -> dict[str, Any]:
        recipe, shape = self.recipe, self.files.shape
        if self.device.type == "cuda":
            self.device = torch.device("cuda", 0)
            torch.cuda.set_device(self.device)
        join_ranks(join_store(store), self.rank, recipe.learner.workers, self.device)
        engine = Engine(self._load_scorer(with_method_head=True), recipe, self.device)
        if self.method.head_reads_last_token:
            engine.scorer.head_tokens = slice(-1, None)
        views = Views(engine, self.method, recipe, self._load_scorer)
        shapes = {name: shape_of(w) for name, w in engine.scorer.trainable.items() if not name.startswith(METHOD_HEAD)}
        dtype = getattr(torch, recipe.model.dtype)
        bucket_bytes = int(recipe.cluster.sync_bucket_megabytes * 2**20)
        self.sender = Sender(shapes, lambda name: whole(engine.scorer.weights[name]), dtype, self.device, bucket_bytes)
        if self.device.type == "cuda" and not recipe.model.lora and (shared or self.rank == 0):
            self.sender.allocate()  # now, so that the probe and the samplers count it
        engine.reset_optimizer(0)
        budget = probe(engine, views, shape, limits, self.method.top_k, shared)
        engine.scorer.recompute_layers = budget.recompute_layers
        if checkpoint is not None:
            load_state(engine, views, checkpoint)
        self.setup = Setup(recipe, shape, self.method, engine, views, budget)
        self._release_memory()
        return {"budget": budget, "uses_hindsight": self.method.uses_hindsight, "own_context": self.method.own_context}

    def feed(self, step: int, groups: Sequence[Group]) -> None:
        if self.step is None:
            self.step = Step(self.setup, step)
            if step == self.recipe.profile_step:
                self.profiler = torch.profiler.profile()
                self.profiler.start()
        self.step.feed(groups)

    def finish(self) -> dict[str, float]:
        assert self.step is not None
        metrics = self.step.finish()
        if self.profiler is not None:
            self.profiler.stop()
            folder = Path(self.recipe.output_dir) / "traces"
            folder.mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(str(folder / f"step-{self.step.number:06}-rank-{self.rank}.json.gz"))
        rate = matrix_rate(self.setup.engine.scorer.head.weight.dtype, self.device)
        peak = rate * self.recipe.learner.workers * sum(self.step.tally.seconds.values())
        self.step = self.profiler = None
        self._release_memory()
        return metrics | {"learner/peak_flop_share": metrics["learner/flop"] / peak}

    def save(self, folder: Path) -> None:
        save_state(self.setup.engine, self.setup.views, folder)
        self._release_memory()

    def send(self, action: str, *arguments: Any) -> Any:
        """The weight-sync service's way to this rank's `Sender`."""
        return getattr(self.sender, action)(*arguments)

    def adapter(self) -> bytes | None:
        """The contents of peft's adapter file, from rank 0."""
        tensors = {adapter_file_name(name): self.sender.read(name).cpu().clone() for name in self.sender.shapes}
        return safetensors.torch.save(tensors) if self.rank == 0 else None

    def _load_scorer(self, with_method_head: bool = False) -> Scorer:
        recipe = self.recipe
        model = load_model(self.files.folder, recipe.model.dtype)
        torch.manual_seed(recipe.seed)  # new weights are the same on every rank, and in every copy
        if recipe.model.lora:
            add_adapter(model, recipe.model.lora)
        head = self.method.make_head(self.files.shape.hidden) if with_method_head else None
        compile = self.device.type == "cuda" if recipe.learner.compile is None else recipe.learner.compile
        return Scorer(model, recipe.rollout.temperature, compile, head and head.to(model.dtype)).eval()

    def _release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # a sampler may be about to wake on this GPU
