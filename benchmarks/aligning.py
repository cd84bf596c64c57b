"""The cost of putting GPT-2 and Pythia-70M, whose tokenizers differ, in one row. The text is Python's documentation."""

import itertools
import json
import tempfile
import time
from contextlib import closing

import numpy as np

from activation_server.config import Config
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import plan_harvest
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.sources.demo import PythonTexts
from activation_server.stream.live_setup import set_up_live
from activation_server.stream.rows import BEGINNING
from activation_server.tokens.corpus import open_corpus
from activation_server.tokens.vocabulary import load_vocabulary
from benchmarks.harvest import DTYPE_NAME
from benchmarks.measure import Samples, line, verdict

MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m"]
AT_ONCE = 2
COPIES = 10  # Of the documentation, which has about 100,000 tokens.


def run(rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch_size": 1024, "buffer_mult": 2, "norm_batches": 1, "model_batch_size": AT_ONCE}
        rest = {"epochs": "forever", "device": "cpu", "dtype": DTYPE_NAME, "state_dir": folder}
        config = Config(models=MODELS, hook_point="blocks.3.hook_resid_post", data=["python:docs"], **sizes, **rest)
        return [*_forward_passes(config, rounds), *_tokenizing(config, rounds)]


def _forward_passes(config: Config, rounds: int) -> list[str]:
    """A step of the whole stream, against each model alone on the same ids, with no padding and no buffer."""
    stream, alone = set_up_live(config), []
    for model in config.models:
        own = config.model_copy(update={"models": [model]})
        alone.append(Harvester(own, plan_harvest(own, resolve_checkpoints(own))))
    rates: list[list[float]] = []
    with closing(stream.read(BEGINNING)) as steps:
        forward_passes = (step for step in steps if step.harvested_rows)
        for first in range(0, (rounds + 1) * AT_ONCE, AT_ONCE):
            sequences = [stream.sequence(id) for id in range(first, first + AT_ONCE)]
            began = time.perf_counter()
            rows = next(forward_passes).harvested_rows
            middle, tokens = time.perf_counter(), 0
            for sequence in sequences:
                for harvester, (ids, _) in zip(alone, sequence.tokenizations, strict=True):
                    tokens += harvester.run([ids]).shape[1]
            rates.append([tokens / (middle - began), tokens / (time.perf_counter() - middle)])
            assert rows == sum(sequence.keep.sum() for sequence in sequences)
    together, apart = (Samples(list(each)) for each in zip(*rates[1:], strict=True))
    return [
        line("both models' tokens, in the stream", together, ",.0f", "tokens/s"),
        line("the same forward passes alone", apart, ",.0f", "tokens/s"),
        verdict("the stream against the passes alone", together / apart, at_least=0.85),
    ]


def _tokenizing(config: Config, rounds: int) -> list[str]:
    """From a file to sequences that are read back from the token log."""
    texts, path = PythonTexts("python:docs"), config.state_dir / "prose.jsonl"
    records = [json.dumps({"text": texts.row(index).value}) + "\n" for index in range(texts.size)]
    path.write_text("".join(records) * COPIES)
    vocabulary, rates = load_vocabulary(config, resolve_checkpoints(config)), []
    for number in range(rounds):
        own = Config(models=MODELS, hook_point="unused", data=[str(path)], state_dir=config.state_dir / str(number))
        began = time.perf_counter()
        with closing(open_corpus(own, vocabulary)) as corpus:
            known = itertools.takewhile(lambda id: corpus.train.count(id + 1) > id, itertools.count())
            sequences = list(map(corpus.train.get, known))
        rows = sum(int(sequence.keep.sum()) for sequence in sequences)
        rates.append(rows / (time.perf_counter() - began))
    read = np.sum([[len(ids) for ids, _ in sequence.tokenizations] for sequence in sequences], axis=0)
    return [
        verdict("rows/s from tokenizing and aligning", Samples(rates), at_least=250_000, spec=",.0f"),
        *(
            f"{rows / count:.1%} of the tokens of {model} are served."
            for model, count in zip(MODELS, read, strict=True)
        ),
    ]
