"""A crosscoder: one set of sparse latents that reconstructs every site's activations."""

import torch
from torch import Tensor, nn


class Crosscoder(nn.Module):
    def __init__(self, n_sites: int, d_model: int, n_latents: int) -> None:
        super().__init__()
        # Each latent starts with one direction for all sites, so any difference between them is learned.
        directions = 0.1 * nn.functional.normalize(torch.randn(n_latents, 1, d_model), dim=-1)
        self.W_dec = nn.Parameter(directions.repeat(1, n_sites, 1))  # [latents, sites, d_model]
        self.W_enc = nn.Parameter(self.W_dec.detach().permute(1, 2, 0).contiguous())  # [sites, d_model, latents]
        self.b_enc = nn.Parameter(torch.zeros(n_latents))
        self.b_dec = nn.Parameter(torch.zeros(n_sites, d_model))

    def encode(self, acts: Tensor) -> Tensor:
        """[batch, sites, d_model] to [batch, latents]."""
        return torch.relu((acts - self.b_dec).flatten(1) @ self.W_enc.flatten(0, 1) + self.b_enc)

    def decode(self, latents: Tensor) -> Tensor:
        return (latents @ self.W_dec.flatten(1)).unflatten(1, self.b_dec.shape) + self.b_dec

    def decoder_norms(self) -> Tensor:
        """[latents, sites]"""
        return self.W_dec.norm(dim=-1)

    def loss(self, acts: Tensor, l1: float) -> Tensor:
        latents = self.encode(acts)
        squared_error = (self.decode(latents) - acts).square().sum((1, 2))
        # A sum of norms, not one norm over all sites, lets a latent save by belonging to one model alone.
        sparsity = latents @ self.decoder_norms().sum(1)
        return (squared_error + l1 * sparsity).mean()
