"""Trains a crosscoder on all of a server's sites, alone or under torchrun. Run it again to continue."""

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# The optimizer imports this. If a process group exists by then, the module's default arguments keep it alive past
# destroy_process_group, and gloo's threads may abort the process as it exits.
import torch.distributed.nn
from tqdm import tqdm

from activation_client import ActivationError, BufferClient, EndOfStream, RequestError, ServerError, fold_factors
from crosscoder import Crosscoder
from page import latent_sections, write_page
from report import pick_latents, plot_histogram, print_contexts, relative_norms
from validation import Validation, measure, validation_batches

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CPU = torch.device("cpu")
SETTINGS = ("steps", "batch_size", "latents", "l1", "lr", "seed")  # These decide the weights.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="localhost:50051", metavar="HOST:PORT")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the checkpoint and the results")
    parser.add_argument("--steps", type=int, default=400, help="(%(default)s)")
    parser.add_argument("--batch-size", type=int, default=256, help="rows a step, all ranks together (%(default)s)")
    parser.add_argument("--latents", type=int, default=1024, help="(%(default)s)")
    parser.add_argument("--l1", type=float, default=1.0, help="the weight of the sparsity penalty (%(default)s)")
    parser.add_argument("--lr", type=float, default=2e-3, help="the peak learning rate (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights (%(default)s)")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="and validate (%(default)s)")
    parser.add_argument("--device", type=torch.device, help="by default, the accelerator if there is one")
    parser.add_argument("--text-from", metavar="HOST:PORT", help="a live server for the report, beside a replay")
    args = parser.parse_args()
    for name in ("steps", "batch_size", "latents", "l1", "lr", "save_every"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a positive number")
    if args.batch_size % WORLD_SIZE:
        parser.error(f"--batch-size {args.batch_size} cannot be split evenly among {WORLD_SIZE} ranks")
    if args.device is None:
        args.device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else CPU
    return args


def schedule(step: int, steps: int) -> tuple[float, float]:
    """Multipliers for the learning rate and the penalty. Both warm up, and the first decays over the last fifth."""
    warm_up = min(1.0, (step + 1) / (0.05 * steps))
    return min(warm_up, (steps - step) / (0.2 * steps)), warm_up


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    found = [torch.load(path, map_location="cpu") if RANK == 0 and path.exists() else None]
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(found)  # The other ranks may be on hosts that do not have the file.
    if found[0] and found[0]["settings"] != settings:
        sys.exit(f"error: {path} was made with {found[0]['settings']}, not {settings}. Choose another --out.")
    return found[0]


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """A kill at any moment leaves the old checkpoint or the new one."""
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def validate(model: Crosscoder, buffer: BufferClient, args: argparse.Namespace) -> Validation:
    return measure(model, validation_batches(args.address, args.batch_size, args.device), len(buffer.info.roles))


def train(buffer: BufferClient, args: argparse.Namespace) -> Crosscoder:
    path, settings = args.out / "checkpoint.pt", {name: getattr(args, name) for name in SETTINGS}
    if checkpoint := load_checkpoint(path, settings):
        buffer.load_state_dict(checkpoint["stream"])
    info = buffer.info
    if len(info.sites) < 2:
        sys.exit("error: this compares two sites or more, and the server has one.")
    if info.validation_rows < args.batch_size:
        sys.exit(f"error: the server has {info.validation_rows} validation_rows. Give it at least {args.batch_size}.")

    torch.manual_seed(args.seed)  # So every rank starts from the same weights.
    model = Crosscoder(len(info.sites), info.widths, args.latents)
    model.b_dec.data.copy_(model.stack(info.mean))
    optimizer = torch.optim.Adam(model.to(args.device).parameters(), fused=True)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])

    first = checkpoint["step"] if checkpoint else 0
    bar = tqdm(range(first, args.steps), desc="Training", initial=first, total=args.steps, disable=RANK != 0)
    for step in bar:
        lr_scale, l1_scale = schedule(step, args.steps)
        optimizer.param_groups[0]["lr"] = args.lr * lr_scale
        optimizer.zero_grad()
        model.loss(buffer.next_batch().site_acts, args.l1 * l1_scale).div(WORLD_SIZE).backward()
        if WORLD_SIZE > 1:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()

        done = step + 1
        if RANK == 0 and (done % args.save_every == 0 or done == args.steps):
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "stream": buffer.state_dict()}
            save_checkpoint(path, {"step": done, "settings": settings, **states})
            if done < args.steps:
                bar.write(f"step {done}: {validate(model, buffer, args)}", file=sys.stderr)
    return model


def finish(model: Crosscoder, buffer: BufferClient, args: argparse.Namespace) -> None:
    torch.save(fold_factors(model.state_dict(), buffer.normalisation_factor), args.out / "crosscoder.pt")
    (args.out / "stream.json").write_text(buffer.info.to_json(), encoding="utf-8")

    result, relative = validate(model, buffer, args), relative_norms(model)
    metrics = {"explained_variance": result.explained_variance, "l0": result.l0, "alive": int((result.fired > 0).sum())}
    plot_histogram(relative[result.fired > 0], buffer.info.sites, args.out / "relative_norms.png")
    print(summary := f"After {args.steps * args.batch_size:,} rows: {result}")
    picked, sections, spliced = pick_latents(relative, result), [], None
    with BufferClient(args.text_from or args.address, device=args.device) as server:
        server.load_state_dict(buffer.state_dict())  # So that a server with other sequences is refused.
        print_contexts(picked, result, server)
        try:
            sections = latent_sections(model, picked, result, server)
            print("Splicing the crosscoder into the models, which takes a while on a CPU.", file=sys.stderr)
            spliced = server.evaluate(model.reconstruct)
        except (RequestError, ServerError) as error:  # A replay has no models, and a live server may not be whole.
            print(f"The report is not complete. {error}", file=sys.stderr)
    if spliced:
        metrics |= {"loss_recovered": spliced.recovered.tolist(), "kl": spliced.kl.tolist()}
        for site, recovered, kl in zip(spliced.sites, spliced.recovered, spliced.kl, strict=True):
            print(f"Spliced into {site.model}: loss recovered {recovered:.3f}, KL {kl:.3f}")
    (args.out / "metrics.json").write_text(json.dumps({name: getattr(args, name) for name in SETTINGS} | metrics))
    write_page(args.out / "report.html", summary, args.out / "relative_norms.png", spliced, sections)


def main() -> None:
    args = parse_arguments()
    if RANK == 0:
        args.out.mkdir(parents=True, exist_ok=True)
    if WORLD_SIZE > 1:
        if args.device.type != "cpu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(args.device))
    buffer = BufferClient(
        args.address,
        batch_size=args.batch_size // WORLD_SIZE,
        rank=RANK,
        world_size=WORLD_SIZE,
        max_rows=args.steps * args.batch_size,
        device=args.device,
        name=f"{args.out.name}/{RANK}",
    )
    try:
        with buffer:
            model = train(buffer, args)
            if RANK == 0:
                finish(model, buffer, args)
    except EndOfStream:
        sys.exit(f"error: the stream ended before step {args.steps}. Give the server more --epochs, and run again.")
    except ActivationError as error:
        sys.exit(f"error: {error}")
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
