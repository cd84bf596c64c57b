import importlib
import json

import numpy as np
import torch
import transformers

from tests import tiny
from tests.examples.scripts import EXAMPLES, run_script


def test_the_saved_transcoder_predicts_the_models_own_mlp_outputs(
    serve, launch, pair, token_file, tmp_path, monkeypatch
):
    hooks = ["blocks.*.mlp.hook_in", "blocks.*.hook_mlp_out"]
    sizes = {"batch_size": 64, "buffer_mult": 2, "model_batch_size": 64, "validation_rows": 16}
    address = serve(models=pair[:1], hook_point=hooks, epochs="forever", evaluation=True, **sizes).address
    flags = ["--out", tmp_path / "out", "--steps", 150, "--latents", 128, "--k", 16, "--lr", 0.01]
    trainer = launch("train_transcoder.py", address, *flags, target=run_script)
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(pair[0]), []
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda module, inputs, output: seen.append((inputs[0], output)))
    with torch.no_grad():
        model(torch.from_numpy(np.load(token_file)))
    inputs, outputs = (torch.stack(each, dim=2)[:, 1:].flatten(0, 1) for each in zip(*seen, strict=True))
    monkeypatch.syspath_prepend(EXAMPLES)
    transcoder = importlib.import_module("train_transcoder").Transcoder(tiny.N_BLOCKS, tiny.D_MODEL, 128, 16)

    assert trainer.wait() == 0, trainer.stderr
    transcoder.load_state_dict(torch.load(tmp_path / "out/transcoder.pt"))
    assert (1 - (transcoder(inputs) - outputs).square().mean(0).sum(-1) / outputs.var(0).sum(-1)).min() > 0.5
    assert len(json.loads(trainer.stdout.splitlines()[0].partition(":")[2])) == tiny.N_BLOCKS
    report = json.loads((tmp_path / "out/circuit_tracer/export.json").read_text())
    assert report["k"] == 16 and 14 < report["l0_after"] < 18 and report["explained_variance_after"] > 0.5
