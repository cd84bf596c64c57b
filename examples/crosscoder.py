"""A crosscoder: one set of sparse latents that reconstructs every site's activations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Acts = Tensor | list[Tensor]
"""[..., sites, d_model], or a list of [..., width] for sites of unequal width."""


class Crosscoder(nn.Module):
    """An L1 crosscoder. `d_model` is one width for all sites, or a width for each.

    A narrower site is padded with zeros to the widest. Its weights there start at zero and get no gradient.
    """

    def __init__(self, n_sites: int, d_model: int | Sequence[int], n_latents: int) -> None:
        super().__init__()
        self.widths = [d_model] * n_sites if isinstance(d_model, int) else list(d_model)
        # Each latent starts with one direction for all sites, so any difference between them is learned.
        directions = 0.1 * nn.functional.normalize(torch.randn(n_latents, max(self.widths)), dim=-1)
        by_site = [directions[:, :width] for width in self.widths]
        self.W_dec = nn.Parameter(self.stack(by_site))  # [latents, sites, d_model]
        self.W_enc = nn.Parameter(self.W_dec.detach().permute(1, 2, 0).contiguous())  # [sites, d_model, latents]
        self.b_enc = nn.Parameter(torch.zeros(n_latents))
        self.b_dec = nn.Parameter(torch.zeros(n_sites, max(self.widths)))

    def stack(self, acts: Acts) -> Tensor:
        """[..., sites, d_model]"""
        if isinstance(acts, Tensor):
            return acts
        return torch.stack([nn.functional.pad(site, (0, max(self.widths) - site.shape[-1])) for site in acts], -2)

    def encode(self, acts: Acts) -> Tensor:
        """[..., latents]"""
        return torch.relu((self.stack(acts) - self.b_dec).flatten(-2) @ self.W_enc.flatten(0, 1) + self.b_enc)

    def decode(self, latents: Tensor) -> Tensor:
        return (latents @ self.W_dec.flatten(1)).unflatten(-1, self.b_dec.shape) + self.b_dec

    def reconstruct(self, acts: Acts) -> Acts:
        """In the form of `acts`, as `BufferClient.evaluate` wants it."""
        output = self.decode(self.encode(acts))
        if isinstance(acts, Tensor):
            return output
        return [output[..., site, :width] for site, width in enumerate(self.widths)]

    def decoder_norms(self) -> Tensor:
        """[latents, sites]"""
        return self.W_dec.norm(dim=-1)

    def loss(self, acts: Acts, l1: float) -> Tensor:
        acts = self.stack(acts)
        latents = self.encode(acts)
        squared_error = (self.decode(latents) - acts).square().sum((1, 2))
        # A sum of norms, not one norm over all sites, lets a latent save by belonging to one model alone.
        sparsity = latents @ self.decoder_norms().sum(1)
        return (squared_error + l1 * sparsity).mean()
