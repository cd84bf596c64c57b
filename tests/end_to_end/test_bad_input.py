"""Bad input gets one clear line, before weights load wherever that can be known."""

import http.server
import json
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import transformers

from activation_server.commands.parser import build_parser
from activation_server.commands.settings import config_from
from activation_server.errors import InputError
from tests import tiny
from tests.servers import write_config
from tests.streams import stream_of


@pytest.fixture
def weightless(settings, tmp_path):
    """Settings whose model fails as soon as its weights are read."""
    folder = shutil.copytree(settings["models"][0], tmp_path / "weightless")
    (folder / "model.safetensors").write_bytes(b"not weights")
    return settings | {"models": [str(folder)]}


def error_line(server):
    assert server.wait() != 0 and "Traceback" not in server.stderr and not server.stdout
    (line,) = [line for line in server.stderr.splitlines() if line.startswith("error: ")]
    assert server.stderr.endswith(line + "\n")
    return line


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "weights of model .* cannot be loaded"),
        ({"hook_point": "blocks.40.hook_resid_pre"}, "past the end of .* blocks 0 to 3"),
        ({"hook_point": "blocks.2.hook_resid_pree"}, "no hook_point .* Near names: blocks.2.hook_resid_pre,"),
        ({"hook_point": "blocks.2.attn.hook_pattern"}, r"not of shape \[batch, pos, width\]"),
        ({"hook_point": "blocks.2.hook_q_input"}, "hook_q_input"),
        ({"hook_point": "layers.2"}, r"no hook_point .* Near names: model\.layers\.2\.$"),
        ({"hook_point": "model.layers.2.mpl:input"}, "Near names: model.layers.2.mlp:input,"),
        ({"hook_point": "model.layers.4.mlp"}, "past the end of .* blocks 0 to 3"),
        ({"hook_point": "model.layers"}, "gets no activations"),
        ({"hook_point": ["model.layers.1", "hook_embed"]}, "Name every hook of this model by its module path"),
        ({"hook_point": ["model.layers.*", "model.layers.1"]}, "names 'model.layers.1' twice"),
        ({"hook_point": "model.layers.*", "normalize": [1.0]}, "normalize lists 1 factors, but there are 4 sites"),
        ({"hook_point": []}, "hook_point is missing"),
        ({"seq_len": 257}, "seq_len 257 is past the context of .* 256"),
        ({"buffer_mult": 10**12}, "needs .* on the host .* Lower buffer_mult"),
        ({"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        ({"buffer_device": "ram"}, "buffer_device 'ram' cannot be used"),
        ({"state_dir": "/dev/null/state"}, "state_dir"),
        ({"data": ["missing/tokens.npy"]}, "missing/tokens.npy"),
        ({"seq_length": 8}, r"'seq_length' is not a key \(did you mean seq_len\?\)"),
        ({"data": [{"path": "x", "wieght": 1}]}, r"'data\[0\].wieght' is not a key \(did you mean weight\?\)"),
        ({"data": [{"path": "x", "seed": 1}]}, r"move seed above the first \[\[data\]\]"),
        ({"epochs": "always"}, "epochs = 'always' should be a valid integer.*, or should be 'forever'"),
        ({"batch_size": 0}, "batch_size = 0 should be greater than or equal to 1"),
        ({"seed": True}, "seed = True should be a number"),
        ({"normalize": [1.0, 2.0]}, "normalize lists 2 factors, but there are 1 sites"),
        ({"normalize": [0.0]}, "greater than 0"),
        ({"skip_positions": 9}, "leaves nothing of seq_len = 9"),
    ],
)
def test_a_fault_is_named_before_weights_are_read(weightless, changes, message):
    with pytest.raises(InputError, match=message) as caught:
        stream_of(weightless, **changes)

    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("rows", "message"), [(np.zeros((0, 9), int), "empty|no "), (np.full((4, 9), 50_000), r"bad\.npy.*50,?000")]
)
def test_bad_tokens_are_named_before_weights_are_read(weightless, rows, message, tmp_path):
    np.save(tmp_path / "bad.npy", rows)

    with pytest.raises(InputError, match=message):
        stream_of(weightless, data=[str(tmp_path / "bad.npy")])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"hidden_size": "32"}, "config of model .* cannot be read"),
        ("config.json", {"is_causal": False}, "attends to later tokens"),
        ("config.json", {"quantization_config": {"quant_method": "new"}}, "quant_method 'new'"),
        ("adapter_config.json", {}, "also holds an adapter"),
    ],
)
def test_a_folder_that_would_give_misleading_rows_is_refused(weightless, file, change, message):
    folder = Path(weightless["models"][0])
    (folder / file).write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))

    with pytest.raises(InputError, match=message):
        stream_of(weightless)


def test_a_model_that_attends_to_later_tokens_is_refused(settings, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 64}
    bert = transformers.BertLMHeadModel(transformers.BertConfig(vocab_size=259, initializer_range=0.2, **sizes))

    with pytest.raises(InputError, match="attends to later tokens"):
        stream_of(settings, models=[tiny.save_model(tmp_path / "bert", bert)])


def test_a_model_that_lacks_weights_is_not_run_with_random_ones(settings, tmp_path):
    model = tiny.random_model()
    partial = {name: value for name, value in model.state_dict().items() if "layers.1.mlp" not in name}
    model.save_pretrained(tmp_path / "partial", state_dict=partial)

    with pytest.raises(InputError, match=r"lacks 3 weights, such as model\.layers\.1\.mlp"):
        stream_of(settings, models=[str(tmp_path / "partial")])


def test_a_models_own_code_is_not_run_unless_the_config_says_so(weightless, serve, tmp_path):
    folder, evidence = Path(weightless["models"][0]), tmp_path / "ran"
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text(f"open({str(evidence)!r}, 'w').close()\nraise ValueError('it ran')\n")
    options = {"models": [str(folder)], "environment": {"HF_MODULES_CACHE": str(tmp_path / "modules")}}

    assert "Set trust_remote_code = true" in error_line(serve(**options)) and not evidence.exists()
    assert "it ran" in error_line(serve(trust_remote_code=True, **options)) and evidence.exists()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated.*HF_TOKEN"),
        (404, "RepoNotFound", "neither a folder nor on"),
        (404, "RevisionNotFound", "no revision 'step1'"),
    ],
)
def test_a_model_that_the_hub_withholds_is_named(status, code, message, settings, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        with pytest.raises(InputError, match=f"'lab/model' .*{message}"):
            stream_of(settings, models=[{"name": "lab/model", "revision": "step1"}])
        hub.shutdown()


def test_the_command_prints_one_line_and_exits(serve, launch, tmp_path):
    (tmp_path / "broken.toml").write_text("seq_len = \n")

    assert "'buffer_size' is not a key" in error_line(serve(buffer_size=3))
    assert "past the end" in error_line(serve("--hook-point", "blocks.9.hook_resid_pre"))
    assert "unrecognized arguments: --sequence-length" in error_line(serve("--sequence-length", 3))
    assert "cannot be read: No such file" in error_line(launch("serve", tmp_path / "absent.toml"))
    assert "line 1" in error_line(launch("serve", tmp_path / "broken.toml"))


def test_a_port_in_use_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = error_line(serve(port=port))

    assert f"127.0.0.1:{port}" in line and "in use" in line


def test_flags_override_the_file(settings, tmp_path):
    path = write_config(tmp_path / "config.toml", settings | {"center": True, "seed": 3})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    flags = "--seq-len 5 --no-center --models a b --normalize 2 0.5 --epochs forever --window-bytes 2MiB --data x y"

    config = config_from(build_parser().parse_args(["serve", str(path), *flags.split()]))

    assert (config.seed, config.seq_len, config.center, config.epochs) == (3, 5, False, "forever")
    assert (config.normalize, config.window_bytes) == ([2, 0.5], 2 << 20)
    assert [model.name for model in config.models] == ["a", "b"] and [s.path for s in config.data] == ["x", "y"]


def test_only_the_demos_own_corpus_is_repeated_forever_and_has_its_outliers_dropped():
    commands = [], ["--data", "mine.txt"], ["--outlier-ratio", "none"]
    demo, own, unfiltered = (config_from(build_parser().parse_args(["serve", *flags])) for flags in commands)

    assert (demo.epochs, own.epochs) == ("forever", 1) and demo.models == own.models
    assert (demo.outlier_ratio, own.outlier_ratio, unfiltered.outlier_ratio) == (10, None, None)
