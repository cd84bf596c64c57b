import importlib
import json
import re
import signal

import numpy as np
import pytest
import torch

from activation_client import BufferClient, Site
from tests import tiny
from tests.examples.scripts import EXAMPLES, run_script
from tests.ranks import two_ranks
from tests.servers import Process, write_config
from tests.streams import batches, hidden_states

SIZES = ["--steps", 40, "--batch-size", 8, "--latents", 48, "--l1", 0.2, "--lr", 0.02, "--save-every", 10]


@pytest.fixture(scope="module")
def settings(pair, token_file, tmp_path_factory):
    data = {"models": pair, "hook_point": "blocks.2.hook_resid_pre", "data": [str(token_file)], "seq_len": 9}
    sizes = {"batch_size": 8, "buffer_mult": 8, "model_batch_size": 8, "validation_rows": 64, "window_bytes": "1MiB"}
    rest = {"normalize": [3.0, 0.5], "dtype": "float32", "device": "cpu", "state_dir": tmp_path_factory.mktemp("state")}
    return data | sizes | rest


@pytest.fixture(scope="module")
def address(settings, tmp_path_factory):
    """Of one server for the whole module."""
    folder = tmp_path_factory.mktemp("server")
    server = Process(folder / "server", ["serve", write_config(folder / "config.toml", settings), "--port", 0])
    yield server.address
    server.kill()


@pytest.fixture(scope="module")
def whole(address, tmp_path_factory):
    """The folder of one unbroken run, with its output in `trainer.out`."""
    out = tmp_path_factory.mktemp("whole")
    arguments = ["train_crosscoder.py", address, "--out", out, "--device", "cpu", *SIZES]
    succeeds(Process(out / "trainer", arguments, target=run_script))
    return out


@pytest.fixture
def train(launch, tmp_path):
    def train(address, name, *flags, **environment):
        arguments = [address, "--out", tmp_path / name, "--device", "cpu", *SIZES, *flags]
        return launch("train_crosscoder.py", *arguments, target=run_script, environment=environment)

    return train


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("report")


def succeeds(process):
    assert process.wait() == 0, process.stderr
    return process


def weights_in(folder):
    return torch.load(folder / "crosscoder.pt")


def apply(weights, acts):
    latents = (torch.einsum("bsd,sdl->bl", acts - weights["b_dec"], weights["W_enc"]) + weights["b_enc"]).relu()
    return latents, torch.einsum("bl,lsd->bsd", latents, weights["W_dec"]) + weights["b_dec"]


def test_the_saved_weights_work_on_the_models_own_activations_as_reported(serve, train, pair, tmp_path):
    address = serve(epochs="forever", model_batch_size=64, evaluation=True).address
    trainer = succeeds(train(address, "run", "--steps", 150, "--batch-size", 32, "--save-every", 1000))
    with BufferClient(address, split="validation", batch_size=64, device="cpu") as client:
        (batch,) = batches(client)
        sequences = [client.sequence(id) for id in batch.sequence]
    ids = [sequence.token_ids for sequence in sequences]
    raw = torch.stack([torch.stack(hidden_states(model, ids, 2))[range(64), batch.position] for model in pair], dim=1)
    latents, output = apply(weights_in(tmp_path / "run"), raw)
    stream_latents, stream_output = apply(torch.load(tmp_path / "run/checkpoint.pt")["model"], batch.acts)
    explained = 1 - (output - raw).square().mean(0).sum(-1) / raw.var(0, correction=0).sum(-1)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())

    # The stream is rounded to bfloat16, and `raw` is not.
    assert torch.dist(latents, stream_latents) < 0.01 * stream_latents.norm()
    assert torch.dist(output * torch.tensor([[3.0], [0.5]]), stream_output) < 0.01 * stream_output.norm()
    assert metrics["explained_variance"] == pytest.approx(explained.tolist(), abs=0.005) and explained[0] > 0.5
    assert metrics["l0"] == pytest.approx(stream_latents.count_nonzero().item() / 64, abs=0.1)
    assert (tmp_path / "run/relative_norms.png").read_bytes().startswith(b"\x89PNG")
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert 0 < max(metrics["kl"]) < 10 and f"<td>{metrics['loss_recovered'][1]:.3f}</td>" in page
    assert "&lt;bos&gt;" in page and "<bos>" not in page and not re.search(r'(src|href)="(?!data:)', page)

    shown = re.findall(r"latent (\d+): .*\n +([\d.]+)  (.*)\n", trainer.stdout)
    assert len(shown) >= 2
    for latent, value, context in shown:
        highest, row = stream_latents[:, int(latent)].max(0)
        tokens, position = sequences[row].tokens, batch.position[row]
        assert float(value) == pytest.approx(highest.item(), abs=0.006)
        assert f'title="{value}"' in page
        assert context[1:].startswith(repr("".join(tokens[:position]) + f"[[{tokens[position]}]]")[1:-1])


def test_three_sites_of_unequal_width_are_trained_and_spliced(serve, train, pair, tmp_path):
    narrow = tiny.save_model(tmp_path / "narrow", tiny.random_model(hidden_size=16))
    address = serve(models=[*pair, narrow], normalize="mean_norm", epochs="forever", evaluation=True).address
    trainer = succeeds(train(address, "run", "--batch-size", 32, "--save-every", 1000))
    weights, metrics = weights_in(tmp_path / "run"), json.loads((tmp_path / "run/metrics.json").read_text())

    assert weights["W_dec"][:, 2, :16].all() and not weights["W_dec"][:, 2, 16:].any()
    assert min(metrics["explained_variance"]) > 0.1 and len(metrics["loss_recovered"]) == 3
    assert re.search(r"relative norms [\d.]+ and [\d.]+ and [\d.]+,", trainer.stdout)


def test_kills_of_the_trainer_and_a_new_server_made_from_stream_json_change_no_weight(
    address, whole, launch, train, tmp_path
):
    assert train(address, "broken", KILL_AT_BATCH="17").wait() == -signal.SIGKILL
    assert train(address, "broken", KILL_IN_SAVE="2").wait() == -signal.SIGKILL
    assert torch.load(tmp_path / "broken/checkpoint.pt")["step"] == 20

    def without_nulls(value):
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    config = without_nulls(json.loads((whole / "stream.json").read_text())["config"])
    config["state_dir"] = str(tmp_path / "empty")
    server = launch("serve", write_config(tmp_path / "again.toml", config), "--port", 0)
    resumed = succeeds(train(server.address, "broken"))

    assert "step 20:" not in resumed.stderr and "step 30:" in resumed.stderr
    torch.testing.assert_close(weights_in(tmp_path / "broken"), weights_in(whole), rtol=0, atol=0)


def test_two_ranks_under_torchrun_continue_a_lone_run_and_only_one_logs(address, whole, train, tmp_path):
    assert train(address, "ranks", KILL_AT_BATCH="12").wait() == -signal.SIGKILL
    script = [EXAMPLES / "train_crosscoder.py", address, "--out", tmp_path / "ranks", "--device", "cpu", *SIZES]
    job = two_ranks(*script, torchrun_flags=["--log-dir", tmp_path / "logs", "--redirects", 3])
    first, second = ("".join(log.read_text() for log in tmp_path.glob(f"logs/*/*/{rank}/*.log")) for rank in (0, 1))

    assert job.returncode == 0, first + second + job.stderr
    torch.testing.assert_close(weights_in(tmp_path / "ranks"), weights_in(whole), rtol=1e-3, atol=1e-4)
    for words in ("Training", "step 30:", "After 320 rows", "latent "):
        assert words in first and words not in second


def test_a_replay_trains_the_same_weights_and_shows_the_same_text(whole, serve, launch, train, settings, tmp_path):
    succeeds(launch("record", write_config(tmp_path / "record.toml", settings), "--out", tmp_path / "recording"))
    replay = launch("serve", "--replay", tmp_path / "recording", "--port", 0)
    replayed = succeeds(train(replay.address, "replay"))
    other_text = train(replay.address, "replay", "--text-from", serve(seed=1).address)

    torch.testing.assert_close(weights_in(tmp_path / "replay"), weights_in(whole), rtol=0, atol=0)
    assert replayed.stdout == (whole / "trainer.out").read_text() and "[[" in replayed.stdout
    assert other_text.wait() == 1 and "seed" in other_text.stderr and "[[" not in other_text.stdout


def test_what_cannot_be_trained_ends_with_its_cause(address, serve, train, pair, tmp_path):
    one_site = serve(models=pair[:1], normalize="none").address

    def last_words(process):
        assert process.wait() != 0 and "Traceback" not in process.stderr
        return process.stderr.splitlines()[-1]

    assert "ended before step 60" in last_words(train(address, "run", "--steps", 60))
    assert "'steps': 60" in last_words(train(address, "run"))
    assert "64 validation_rows" in last_words(train(address, "large", "--batch-size", 128))
    assert "--lr must be a positive" in last_words(train(address, "nan", "--lr", "nan"))
    assert "among 3 ranks" in last_words(train(address, "uneven", WORLD_SIZE="3"))
    assert "two sites" in last_words(train(one_site, "one"))
    assert not list(tmp_path.glob("*/crosscoder.pt"))


def test_text_from_the_corpus_and_the_config_stays_text(report, tmp_path):
    assert report.context(["a\n", "\x1b[2J", "\u202eb"], 1) == r"'a\n[[\x1b[2J]]\u202eb'"

    # As mathematics, this would be a syntax error.
    report.plot_histogram(torch.zeros(0, 2), [Site(r"runs/$\nope{$", "hook")] * 2, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size


def test_a_relative_norm_is_a_sites_share_whatever_its_width(report):
    model = report.Crosscoder(2, 2, 3)
    model.W_dec.data = torch.tensor([[[3.0, 4], [0, 0]], [[0, 0], [0, 2]], [[3, 4], [9, -12]]])
    uneven = report.Crosscoder(3, [4, 1, 1], 1)
    uneven.W_dec.data = torch.tensor([[[1.0, 1, 1, 1], [1, 0, 0, 0], [2, 0, 0, 0]]])

    np.testing.assert_allclose(report.relative_norms(model), [[1, 0], [0, 1], [0.25, 0.75]])
    np.testing.assert_allclose(report.relative_norms(uneven), [[0.25, 0.25, 0.5]])
