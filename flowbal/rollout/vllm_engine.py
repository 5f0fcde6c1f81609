"""vLLM's async engine behind the sampler contract."""

import asyncio
import itertools
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from vllm import AsyncEngineArgs, SamplingParams
from vllm.config.lora import MaxLoRARanks
from vllm.exceptions import RetryableRequestError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.utils.import_utils import import_pynvml
from vllm.v1.engine.async_llm import AsyncLLM

from flowbal.errors import InputError
from flowbal.model.files import CPU_CACHE_BYTES, ModelFiles
from flowbal.model.loading import lora_config
from flowbal.recipe.schema import Recipe
from flowbal.records import Limits, Request
from flowbal.rollout.worker import Piece, SamplingEngine

CPU_BLOCK_TOKENS = 32


class VllmEngine(SamplingEngine):
    def __init__(
        self, recipe: Recipe, files: ModelFiles, limits: Limits, stop_ids: Collection[int], device: str, shared: bool
    ) -> None:
        if device == "cpu" and not current_platform.is_cpu():
            raise InputError("rollout.engine: this vLLM needs a GPU; use `embedded`, or the CPU plugin of `make setup`")
        rollout, self.lora, self.stop_ids = recipe.rollout, recipe.model.lora, list(stop_ids)
        self.arguments: dict[str, Any] = {
            "model": str(files.folder),
            "dtype": recipe.model.dtype,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # the model's own file must not fill in sampling settings
            "logprobs_mode": "processed_logprobs",  # after the temperature, like the learner's
            "max_model_len": limits.sampler_tokens,
            "max_num_seqs": rollout.max_sequences,
            "scheduling_policy": "priority",
            "enable_prefix_caching": True,
            "kv_cache_dtype": rollout.kv_cache_dtype,
            "tensor_parallel_size": rollout.tensor_parallel,
            "distributed_executor_backend": "mp" if rollout.tensor_parallel > 1 else "uni",
            "worker_extension_cls": "flowbal.rollout.vllm_weights.VllmWeights",
            "disable_log_stats": True,
            "seed": recipe.seed,
        }
        if self.lora:
            rank = min(size for size in get_args(MaxLoRARanks) if size >= self.lora.rank)
            self.arguments |= {"enable_lora": True, "max_lora_rank": rank}
        if device == "cuda":
            os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", "86400")  # the driver keeps the deadline
            os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # seeded requests never use what it would compile
            free = min(free / total for free, total in map(_memory, range(rollout.tensor_parallel)))
            self.arguments |= {"gpu_memory_utilization": free * rollout.gpu_memory_share, "enable_sleep_mode": shared}
        else:
            os.environ |= {
                "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty list for GPUs still to come, and turns to Triton
                "TORCHDYNAMO_DISABLE": "1",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker needs no process of its own
            }
            sequence = (limits.sampler_tokens + 2 * CPU_BLOCK_TOKENS) * files.shape.kv_values_per_token * 4
            cache = max(2 * sequence, min(rollout.max_sequences * sequence, CPU_CACHE_BYTES))
            self.arguments |= {"enforce_eager": True, "block_size": CPU_BLOCK_TOKENS, "kv_cache_memory_bytes": cache}
        self.adapter: LoRARequest | None = None
        self.asleep = False
        self.paused = False
        self.numbers = itertools.count(1)

    async def start(self) -> None:
        self.engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**self.arguments))

    def generate(self, requests: list[Request]) -> list["asyncio.Future[Piece]"]:
        return [asyncio.ensure_future(self._generate(request)) for request in requests]

    async def _generate(self, request: Request) -> Piece:
        sampling, given = request.sampling, [] if request.continuation is None else request.continuation.tolist()
        settings: dict[str, Any] = {"max_tokens": sampling.max_tokens, "logprobs": 0}
        if given:  # the context's blocks come from the prefix cache, and only the continuation's rows get logits
            settings = {"max_tokens": 1, "prompt_logprobs": 0, "prompt_logprob_start": len(request.prompt) - 1}
        parameters = SamplingParams(
            **settings,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=request.seed,
            stop_token_ids=[*self.stop_ids, *sampling.stop_ids],
            skip_reading_prefix_cache=False,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt, name = {"prompt_token_ids": request.prompt.tolist() + given}, str(next(self.numbers))
        piece, adapter = Piece([], []), None if request.reference else self.adapter
        if self.paused:
            return piece
        with suppress(RetryableRequestError):  # it crossed paths with an interruption, and is sent again afterwards
            stream = self.engine.generate(prompt, parameters, name, lora_request=adapter, priority=request.priority)
            async for result in stream:
                if (output := result.outputs[0]).token_ids and given:
                    piece = Piece(given, list(result.prompt_logprobs.logprobs[-len(given) :]))
                elif output.token_ids:
                    piece = Piece(list(output.token_ids), list(output.logprobs.logprobs))
        return piece

    async def interrupt(self) -> None:
        self.paused = True
        await self.engine.pause_generation(mode="abort", clear_cache=True)

    async def sleep(self) -> None:
        if not self.asleep:
            # Full weights are about to be replaced, so they are dropped. An adapter's base goes to the host.
            await self.engine.sleep(level=1 if self.lora else 2)
        self.asleep = True

    async def begin_update(self) -> None:
        if self.asleep:
            await self.engine.wake_up(tags=["weights"])

    async def receive(self, action: str, *arguments: Any) -> None:
        await self.engine.collective_rpc(action, args=arguments)

    async def finish_update(self, adapter: bytes | None) -> None:
        if self.asleep:
            await self.engine.wake_up(tags=["kv_cache"])
        if adapter is not None:
            await self._load_adapter(adapter)
        if not await self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that older weights had computed")
        await self.engine.resume_generation()
        self.asleep = self.paused = False

    async def _load_adapter(self, adapter: bytes) -> None:
        assert self.lora is not None
        number, folder = next(self.numbers), Path(tempfile.mkdtemp())  # vLLM ignores new files under an old number
        lora_config(self.lora).save_pretrained(folder)
        (folder / "adapter_model.safetensors").write_bytes(adapter)
        if self.adapter is not None:
            await self.engine.remove_lora(self.adapter.lora_int_id)
        self.adapter = LoRARequest(f"policy-{number}", number, str(folder))
        try:
            await self.engine.add_lora(self.adapter)  # the only adapter, so vLLM never evicts it and reads it again
        finally:
            shutil.rmtree(folder)


def _memory(device: int) -> tuple[int, int]:
    """Free and total bytes. Asking the driver, rather than CUDA, leaves no context on the GPU."""
    nvml = import_pynvml()
    nvml.nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByIndex(current_platform.device_id_to_physical_device_id(device))
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.free, memory.total
