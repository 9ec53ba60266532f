"""The torch engine and its batching against eager PyTorch, on one GPU and with no server.

Prints the tables of docs/benchmarks.md. Each model is built under the gate first.
"""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import click
import torch
import transformers

from gpu_courses import TASKS
from race import note
from slipway_backend.manifest import Manifest
from slipway_backend.tasks import Model
from slipway_build import build, workspace
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository


@click.command(help=__doc__)
@click.argument("tasks", nargs=-1, type=click.Choice(TASKS))
@click.option("--work", type=Path, default=Path(__file__).with_name(".work") / "gpu")
@click.option("--rounds", default=7)
@click.option("--target", type=click.Choice(["gpu", "cpu"]), default="gpu", help="To try it out.")
def main(tasks: tuple, work: Path, rounds: int, target: str) -> None:
    tasks, device = tasks or tuple(TASKS), "cuda" if target == "gpu" else "cpu"
    if target == "gpu" and not torch.cuda.is_available():
        raise click.ClickException("PyTorch sees no NVIDIA GPU here.")
    folders = [work.absolute() / task for task in tasks]
    with ProcessPoolExecutor(len(tasks), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(prepare, folders, [target] * len(tasks)))
    card = torch.cuda.get_device_name() if target == "gpu" else "CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    for folder in folders:
        manifest = Manifest.read(built := folder / "built")
        print(f"## {folder.name}, in {manifest.deployment.precision}\n")
        for tried in manifest.candidates:
            print(f"- {tried.precision} {tried.detail}: {tried.verdict or tried.lost_because}")
        with closing(Model(built, manifest.deployment, folder)) as model:
            for title, table in TASKS[folder.name].races(model, folder / "source", device, rounds):
                print(f"\n### {title}\n\n{table}\n", flush=True)


def prepare(folder: Path, target: str) -> None:
    """Write the task's checkpoint and build it, unless that is done. Both stay in `folder`."""
    task, source = TASKS[folder.name], folder / "source"
    os.environ["SLIPWAY_CACHE"] = str(folder / "cache")
    torch.set_num_threads(max(2, torch.get_num_threads() // 2))
    if not source.exists():
        note(f"Writing the checkpoint for {folder.name}")
        task.write(source)
    if not (folder / "built").exists():
        recipe = Recipe(source=str(source), engine="torch", target=target, **task.options)
        with workspace.scratch() as scratch:
            shutil.move(build.unserved(Repository(folder), "m", recipe, scratch), folder / "built")


if __name__ == "__main__":
    main()
