"""Trainers that run in processes of their own."""

import json
import os
import sys
import time

import torch
import torch.distributed as distributed

from activation_client import BufferClient
from activation_server.__main__ import main


def print_rows(arguments):
    """Prints each batch's row numbers until it is killed."""
    address, options = arguments
    client = BufferClient(address, device="cpu", **options)
    while True:
        print(*client.next_batch().sequence.tolist(), flush=True)
        time.sleep(0.002)


def printed_rows(process):
    return [int(row) for row in process.stdout.rpartition("\n")[0].split()]


def print_status_to_closed_pipe(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)
    main(["status", *arguments])


def train_as_rank(arguments):
    address, out, rank, world_size = arguments
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", (out / "rendezvous").as_uri(), rank=rank, world_size=world_size)
    client = BufferClient(address, rank=rank, world_size=world_size, device="cpu", max_rows=7 * 16)
    steps = []
    for acts in client:
        parts = [torch.empty_like(acts) for _ in range(world_size)]
        distributed.all_gather(parts, acts)
        steps.append(torch.cat(parts))
    torch.save(torch.cat(steps), out / f"rows-{rank}.pt")
    (out / f"state-{rank}.json").write_text(json.dumps(client.state_dict()))
    distributed.barrier()
    distributed.destroy_process_group()
