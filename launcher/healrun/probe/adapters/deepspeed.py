"""DeepSpeed by itself. The script owns the loop, and load_checkpoint follows the `latest` file that we restore."""

from __future__ import annotations

import json
import os
from typing import Any

from ..runtime import channel
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch
from .adapter import Adapter

ADAPTER = Adapter("deepspeed")


def install() -> None:
    on_import("deepspeed.runtime.engine", lambda module: patch(module.DeepSpeedEngine, "save_checkpoint", _save))
    on_import("deepspeed", lambda module: patch(module, "initialize", _initialize))


def _initialize(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    channel.fact("sharded", True)
    result = real(*args, **{**kwargs, **(_split(kwargs) or {})})
    _offer_split(result[0], kwargs)
    return result


@guarded
def _split(given: dict[str, Any]) -> dict[str, Any] | None:
    sizes = ADAPTER.split()
    if not sizes:
        return None
    config = given["config"]
    if isinstance(config, str):
        with open(config, "rb") as file:
            config = json.load(file)
    return {"config": {**config, "train_micro_batch_size_per_gpu": sizes[0], "gradient_accumulation_steps": sizes[1]}}


@guarded
def _offer_split(engine: Any, given: dict[str, Any]) -> None:
    # Only where DeepSpeed builds the loader does its batch size decide anything.
    possible = given.get("training_data") is not None and "config" in given
    ADAPTER.offer_split(engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps(), possible)


def _save(real: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("save_dir", "tag"), args), **kwargs)
    tag = f"global_step{engine.global_steps}" if given.get("tag") is None else given["tag"]
    with ADAPTER.saving(os.path.join(given["save_dir"], str(tag)), every_rank=True, resume_from=given["save_dir"]):
        return real(engine, *args, **kwargs)
