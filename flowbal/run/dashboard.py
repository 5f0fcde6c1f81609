"""Sends a run's figures to W&B, from a thread of its own, so that an outage never holds up training."""

import logging
import os
import queue
import threading
import uuid
from pathlib import Path
from typing import Any

from flowbal.recipe.schema import Recipe
from flowbal.storage import write_whole

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20
CLOSE_SECONDS = 60


class Dashboard:
    """Does nothing unless the recipe has a `wandb` section."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, Path(recipe.output_dir)
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._send, daemon=True)
        self.failed = False

    def __enter__(self) -> "Dashboard":
        if self.recipe.wandb:
            self.thread.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.thread.is_alive():
            self.failed = error is not None
            self.rows.put(None)
            self.thread.join(CLOSE_SECONDS)

    def log(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]] | None = None) -> None:
        if self.thread.is_alive():
            self.rows.put(metrics | {"step": step} | ({"samples": samples} if samples else {}))

    def _send(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        assert self.recipe.wandb is not None
        try:
            if not (id_file := self.folder / "wandb-id").exists():
                write_whole(id_file, uuid.uuid4().hex)
            name = id_file.read_text()
            try:
                run = self._open(wandb, self.recipe.wandb.mode, name)
            except wandb.Error as error:
                advice = f"`wandb sync --id {name}` sends the offline run later"
                log.warning("W&B is out of reach (%s); %s", type(error).__name__, advice)
                run = self._open(wandb, "offline", f"{name}-offline")  # the failed attempt still holds the id
            # W&B drops rows behind its own counter, as a resumed run's are. Ours go against our own axis.
            run.define_metric("*", step_metric="step")
            while (row := self.rows.get()) is not None:
                if samples := row.get("samples"):
                    row["samples"] = wandb.Table(list(samples[0]), [list(sample.values()) for sample in samples])
                run.log(row)
            run.finish(int(self.failed))
        except Exception as error:
            log.warning("W&B failed (%s); metrics.jsonl still has every step", type(error).__name__)

    def _open(self, wandb: Any, mode: str | None, run_id: str) -> Any:
        settings = self.recipe.wandb
        assert settings is not None
        return wandb.init(
            **settings.model_dump() | {"mode": mode, "name": settings.name or self.folder.name},
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=self.folder,
            config=self.recipe.model_dump(),
            allow_val_change=True,
            # Only figures and samples: no console, code, git state or command line.
            settings=wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                init_timeout=CONNECT_SECONDS,
                login_timeout=CONNECT_SECONDS,
            ),
        )
