"""How the models and data in inputs/ were made: `python -m tests.golden.make_inputs`.

Do not run it again. Other library versions would write other bytes, which outputs/ does not describe.
"""

import json
import random

import numpy as np

from tests import tiny
from tests.golden.expected import INPUTS

WORDS = ["a", "row", "of", "the", "stream", "is", "dealt", "once,", "never", "twice.", "naïve", "漢字", "42"]


def sentences(count, most_words, seed):
    chance = random.Random(seed)
    return [f"{n} " + " ".join(chance.choices(WORDS, k=chance.randint(1, most_words))) for n in range(count)]


def main():
    for seed, name in enumerate(["base", "tuned"]):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 4}
        tiny.save_model(INPUTS / name, tiny.random_model(seed=seed, tie_word_embeddings=True, **sizes))
    tokens = np.random.default_rng(0).integers(3, tiny.VOCAB_SIZE, (40, 12), np.int32)
    tokens[:, 0] = tiny.BOS
    tokens[::7, 9:] = tiny.PAD
    np.save(INPUTS / "tokens.npy", tokens)
    (INPUTS / "prose.txt").write_bytes("".join(f"{line}\n" for line in sentences(36, 12, seed=0)).encode())
    notes = [json.dumps({"text": line.upper()}) for line in sentences(6, 4, seed=1)]
    (INPUTS / "notes.jsonl").write_bytes("".join(f"{line}\n" for line in notes).encode())


if __name__ == "__main__":
    main()
