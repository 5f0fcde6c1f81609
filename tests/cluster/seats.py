"""Run on a cluster's head: places a recipe and prints each seat's node and GPUs, a line for each line of overrides."""

import asyncio
import json
import os
import sys
from pathlib import Path

import ray

from flowbal.errors import InputError, RunError
from flowbal.model.files import ModelFiles
from flowbal.recipe.loader import load_recipe
from flowbal.run.cluster import connect
from flowbal.run.layout import lay_out
from flowbal.run.placement import Placement, worker_files


async def place(recipe, connection, spawn):
    layout = lay_out(recipe, connection.gpus, False, recipe.learner.workers)
    logs, files = Path(recipe.output_dir, "logs"), ModelFiles("model", Path(recipe.model.name), None, ())
    logs.mkdir(parents=True, exist_ok=True)
    seconds = recipe.cluster.schedule_timeout_seconds
    placement = Placement(layout, connection, seconds, logs, worker_files(recipe, files))
    try:
        await placement.ready()
        hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
        nodes = ray.util.placement_group_table(placement.group)["bundles_to_node_id"]
        found = {"shared": layout.shared}
        for role, seats in (("learner", layout.learners), ("sampler", layout.samplers)):
            found[role] = [[hosts[nodes[seat.bundle]], await placement.gpu_ids(seat)] for seat in seats]
            if spawn:
                worker = await placement.spawn(role, 0, seats[-1])
                found[f"last {role}"] = await worker.actor.__ray_call__.remote(environment)
        return found
    finally:
        placement.release()


def environment(_):
    return {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "HOME")}


def main():
    with connect(load_recipe("quickstart", [f"cluster.address={sys.argv[1]}"])) as connection:
        for line in sys.stdin:
            overrides, spawn = json.loads(line)
            try:
                found = asyncio.run(place(load_recipe("quickstart", overrides), connection, spawn))
            except (InputError, RunError) as error:
                found = {type(error).__name__: str(error)}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
