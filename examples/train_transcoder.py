"""Trains a cross-layer transcoder. Each block's latents read its MLP's input, and write to every later MLP's output.

activation-server serve --models openai-community/gpt2 --hook-point 'blocks.*.mlp.hook_in' 'blocks.*.hook_mlp_out' ...
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from activation_client import BufferClient, RequestError, export_dictionary, fold_factors


class Transcoder(nn.Module):
    """A TopK cross-layer transcoder, with its weights laid out as `export_dictionary` takes them."""

    def __init__(self, n_blocks: int, d_model: int, n_latents: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.W_enc = nn.Parameter(torch.randn(n_blocks, d_model, n_latents) / d_model**0.5)
        self.b_enc = nn.Parameter(torch.zeros(n_blocks, n_latents))
        # Block b's decoder takes the latents of blocks 0 to b.
        self.W_dec = nn.ParameterList(torch.zeros((block + 1) * n_latents, d_model) for block in range(n_blocks))
        self.b_dec = nn.Parameter(torch.zeros(n_blocks, d_model))

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, blocks, d_model] to the same shape."""
        scores = torch.einsum("nbd,bdl->nbl", inputs, self.W_enc) + self.b_enc
        top = scores.relu().topk(self.k, dim=-1)
        latents = torch.zeros_like(scores).scatter(-1, top.indices, top.values)
        outputs = [latents[:, : block + 1].flatten(1) @ decoder for block, decoder in enumerate(self.W_dec)]
        return torch.stack(outputs, dim=1) + self.b_dec


def is_output(hook: str) -> bool:
    """A module path is that module's output, unless it ends in `:input`."""
    return hook.endswith("mlp_out") if "hook_" in hook else not hook.endswith(":input")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("address", nargs="?", default="localhost:50051", metavar="HOST:PORT")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--steps", type=int, default=1000, help="(%(default)s)")
    parser.add_argument("--latents", type=int, default=1024, help="for each block (%(default)s)")
    parser.add_argument("--k", type=int, default=16, help="active latents for each block (%(default)s)")
    parser.add_argument("--lr", type=float, default=2e-3, help="(%(default)s)")
    args = parser.parse_args()

    with BufferClient(args.address) as buffer:
        info, n_blocks = buffer.info, len(buffer.info.sites) // 2
        if [is_output(site.hook) for site in info.sites] != [False] * n_blocks + [True] * n_blocks:
            parser.error("the server's sites must be each block's MLP input, and then each block's hook_mlp_out")
        ins, outs = range(n_blocks), range(n_blocks, 2 * n_blocks)
        torch.manual_seed(0)
        model = Transcoder(n_blocks, info.d_model, args.latents, args.k)
        model.b_dec.data.copy_(info.mean[n_blocks:])
        optimizer = torch.optim.Adam(model.parameters(), args.lr)
        variance = info.std[n_blocks:].square().sum()
        for _ in (bar := tqdm(range(args.steps), desc="Training")):
            inputs, outputs = buffer.next().split(n_blocks, dim=1)
            unexplained = (model.to(inputs.device)(inputs) - outputs).square().sum((1, 2)).mean() / variance
            optimizer.zero_grad()
            unexplained.backward()
            optimizer.step()
            bar.set_postfix(explained_variance=1 - unexplained.item())

        if info.config.get("evaluation") and info.validation_rows:
            tqdm.write("Splicing each block's transcoder into the model.", file=sys.stderr)
            result = buffer.evaluate(
                lambda acts: torch.cat([acts[:, :n_blocks], model(acts[:, :n_blocks])], dim=1),
                sequences=8,
                splice=outs,
            )
            print("KL with each MLP replaced:", [round(kl, 3) for kl in result.kl.tolist()])

        weights = model.cpu().state_dict()
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save(fold_factors(weights, info.factors, inputs=ins, outputs=outs), args.out / "transcoder.pt")
        (args.out / "stream.json").write_text(info.to_json(), encoding="utf-8")
        try:
            path = args.out / "circuit_tracer"
            found = export_dictionary(
                path, weights, buffer, format="circuit_tracer", inputs=ins, outputs=outs, k=args.k
            )
        except RequestError as error:
            print(f"transcoder.pt is saved, but not exported. {error}", file=sys.stderr)
            return
    print(
        f"With thresholds in place of TopK, L0 goes from {found.l0_before:.1f} to {found.l0_after:.1f}, and explained "
        f"variance from {found.explained_variance_before:.3f} to {found.explained_variance_after:.3f}."
    )


if __name__ == "__main__":
    main()
