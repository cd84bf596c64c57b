"""What the process that forks the tests' servers imports once, for all of them."""

import gc
import importlib

for name in (
    "activation_server.__main__",
    "activation_server.commands.serve",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "matplotlib.figure",
    "pytest",
    "tests.conftest",
):
    importlib.import_module(name)

gc.freeze()  # Or each fork's first full collection would visit, and so copy, all of that memory.
