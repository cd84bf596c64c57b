"""Lightning and Accelerate, which read ahead and divide batches among ranks. `make recipes` runs this."""

import itertools

import lightning
import pytest
import torch
from accelerate.data_loader import prepare_data_loader

from activation_client import RequestError, StateMismatchError
from tests.ranks import two_ranks
from tests.recipes.pages import ROOT, run_code
from tests.recipes.run_frameworks import QUIET, Witness, lightning_module, with_lightning

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def address(serve):
    return serve(batch_size=16, buffer_mult=4).ready().address


@pytest.fixture
def whole(address, connect):
    with connect(address) as client:
        return torch.cat(list(client))


def trained_on(folder):
    return torch.cat([torch.load(path) for path in sorted(folder.glob("step-*"))])


def run_job(*arguments):
    return two_ranks(ROOT / "tests/recipes/run_frameworks.py", *arguments, environment={"ACCELERATE_USE_CPU": "true"})


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_two_ranks_that_are_killed_and_resumed_train_on_every_row_once_and_in_order(
    framework, address, whole, tmp_path
):
    killed = run_job(framework, address, tmp_path, 7)
    assert killed.returncode and (tmp_path / "step-0006-rank-1.pt").exists(), killed.stderr
    first_step = (tmp_path / "step-0000-rank-0.pt").stat().st_mtime_ns

    resumed = run_job(framework, address, tmp_path)

    assert resumed.returncode == 0, resumed.stderr
    assert (tmp_path / "step-0000-rank-0.pt").stat().st_mtime_ns == first_step
    assert torch.equal(trained_on(tmp_path), whole)
    assert "same rows as another rank" not in resumed.stderr


def test_lightnings_short_epochs_lose_no_row(address, whole, tmp_path):
    with_lightning(address, Witness(tmp_path), limit_train_batches=8, max_epochs=4)

    assert torch.equal(trained_on(tmp_path), whole)


def test_a_ranks_loader_is_refused_by_way_of_prepare(address, tmp_path):
    result = run_job("prepared-loader", address, tmp_path)

    assert result.returncode and "Leave the loader out of accelerator.prepare" in result.stderr
    assert not list(tmp_path.glob("step-*"))


def test_ranks_that_would_all_read_the_same_rows_are_refused(address, tmp_path):
    result = run_job("without-ranks", address, tmp_path)

    assert result.returncode and "give it rank=1, world_size=2" in result.stderr
    assert not list(tmp_path.glob("step-*-rank-1.pt"))


def test_a_loader_that_joins_batches_is_one_loop(address, whole, connect):
    dataset = run_code("recipes.md", "PyTorch DataLoader")["Batches"](connect(address))
    loader = prepare_data_loader(torch.utils.data.DataLoader(dataset, batch_size=4))

    assert torch.equal(torch.cat(list(loader)).flatten(0, 1), whole)


def test_a_state_that_lightning_saved_a_batch_ahead_is_refused_when_it_is_loaded(address, connect, tmp_path, caplog):
    def fit(steps, **options):
        trainer = lightning.Trainer(max_steps=steps, default_root_dir=tmp_path, **QUIET)
        trainer.fit(lightning_module(Witness(tmp_path)), connect(address), **options)

    fit(3)

    assert "This state cannot be resumed, because Lightning has read ahead" in caplog.text
    with pytest.raises(StateMismatchError, match=r"Lightning had read ahead.*batch\.state"):
        fit(6, ckpt_path=next(tmp_path.rglob("*.ckpt")))


def test_the_batch_that_lightning_drops_between_two_fits_is_an_error(address, connect, tmp_path):
    client, module = connect(address), lightning_module(Witness(tmp_path))
    lightning.Trainer(max_steps=3, enable_checkpointing=False, **QUIET).fit(module, client)

    with pytest.raises(RequestError, match="Lightning read a batch ahead, and lost it"):
        lightning.Trainer(max_steps=3, enable_checkpointing=False, **QUIET).fit(module, client)


def test_a_state_that_is_loaded_after_lightning_has_read_a_batch_is_an_error(address, connect, tmp_path):
    client, module = connect(address), lightning_module(Witness(tmp_path))
    state = client.next_batch().state
    module.on_train_start = lambda: client.load_state_dict(state)

    with pytest.raises(RequestError, match="Load it before the loop"):
        lightning.Trainer(max_steps=3, enable_checkpointing=False, **QUIET).fit(module, client)


def test_accelerates_stateful_loader_saves_in_time_and_is_not_refused(address, whole, connect):
    def stateful_loader():
        client = connect(address)
        loader = run_code("recipes.md", "PyTorch DataLoader")["loader_for"](client)
        loader.dataset.state_dict, loader.dataset.load_state_dict = client.state_dict, client.load_state_dict
        return prepare_data_loader(loader, use_stateful_dataloader=True)

    first, second = stateful_loader(), stateful_loader()
    head = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())

    assert torch.equal(torch.cat([*head, *second]), whole)


@pytest.mark.parametrize("dispatch", [True, False])
def test_accelerates_loader_is_refused_only_where_it_would_lose_a_batch(address, whole, connect, dispatch):
    client = connect(address)
    loader = run_code("recipes.md", "PyTorch DataLoader")["loader_for"](client)
    loader = prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, dispatch_batches=dispatch)
    start = client.state_dict()

    assert len(list(itertools.islice(loader, 3))) == 3
    with pytest.raises(StateMismatchError, match="Accelerate had read ahead"):
        connect(address).load_state_dict(client.state_dict())
    with pytest.raises(RequestError, match="Accelerate read a batch ahead, and lost it"):
        next(iter(loader))

    client.load_state_dict(start)
    assert torch.equal(torch.cat(list(loader)), whole)
    connect(address).load_state_dict(client.state_dict())
