"""One rank of a Lightning or Accelerate job: `CASE ADDRESS FOLDER [KILL_AT_STEP]`. Each step's rows go to a file."""

import gc
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed.nn  # Before there is a process group, which it would keep alive.

from activation_client import BufferClient
from tests.recipes.pages import run_code

RANK = int(os.environ.get("RANK", 0))


class Witness(torch.nn.Module):
    """Its count of steps is saved with its weights, so a resumed run overwrites just the steps that were lost."""

    def __init__(self, folder, kill_at=-1):
        super().__init__()
        self.folder, self.kill_at = folder, int(kill_at)
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, acts):
        torch.save(acts, self.folder / f"step-{int(self.steps):04}-rank-{RANK}.pt")
        if self.steps == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        return (self.weight * acts).square().mean()


def lightning_module(model):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch if torch.is_tensor(batch) else batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module()


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def with_lightning(address, model, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    checkpoints = ModelCheckpoint(model.folder, every_n_train_steps=3)
    saved = next(model.folder.glob("*.ckpt"), None)
    train = run_code("recipes.md", "Lightning")["train"]
    train(address, lightning_module(model), checkpoints, resume_from=saved, **QUIET | options)


def with_accelerate(address, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run_code("recipes.md", "Accelerate")["train"](address, model, optimizer, model.folder, save_every=3)


def prepared_loader(address, model):
    from accelerate import Accelerator

    accelerator = Accelerator()
    buffer = BufferClient(address, rank=accelerator.process_index, world_size=accelerator.num_processes)
    for acts in accelerator.prepare(run_code("recipes.md", "PyTorch DataLoader")["loader_for"](buffer)):
        model(acts)


def without_ranks(address, model):
    torch.distributed.init_process_group("gloo")
    model(BufferClient(address).next())


CASES = {
    "lightning": lambda address, model: with_lightning(address, model, devices=2, strategy="ddp"),
    "accelerate": with_accelerate,
    "prepared-loader": prepared_loader,
    "without-ranks": without_ranks,
}

if __name__ == "__main__":
    case, address, folder, *kill_at = sys.argv[1:]
    CASES[case](address, Witness(Path(folder), *kill_at))
    gc.collect()  # The wrapped model refers to the process group.
    torch.distributed.destroy_process_group()
