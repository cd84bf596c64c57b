"""Runs in circuit-tracer's own environment: loads each export in a folder, and saves what the library makes of it."""

import sys
from pathlib import Path

import torch
from circuit_tracer import ReplacementModel

from tests.recipes.pages import run_code


def main(folder):
    ids, results = torch.load(folder / "ids.pt"), {}
    for path in sorted(each.parent for each in folder.glob("*/config.yaml")):
        if path.name == "top_k":
            found = run_code("weights.md", "In circuit-tracer", path=path)
            model, graph = found["model"], found["graph"]
            results["graph"] = {"edges": graph.adjacency_matrix, "features": len(graph.selected_features)}
        else:
            model = ReplacementModel.from_pretrained("EleutherAI/pythia-70m", str(path))
        context = model.setup_attribution(ids)
        names = [f"blocks.{block}.{model.feature_output_hook}" for block in range(model.cfg.n_layers)]
        _, cache = model.run_with_cache(ids, names_filter=names)
        outputs = torch.cat(list(cache.values())).detach() - context.error_vectors
        results[path.name] = {"latents": context.activation_matrix.to_dense(), "outputs": outputs}
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
