"""Builds the live stream from a config: every check that needs no weights first, then the weights and factors."""

import gc
import logging
from collections.abc import Callable

import numpy as np
import torch

from activation_server.buffer.deal import Geometry
from activation_server.buffer.slots import BufferPool
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.harvest.calibration import (
    Calibration,
    calibrate,
    forward_batches,
)
from activation_server.harvest.forward_batch import with_model_batch_size
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.plan import find_device, plan_harvest
from activation_server.harvest.saved_calibration import load_or_estimate, prepare_folder
from activation_server.harvest.scaling import Scaler
from activation_server.models.checkpoints import resolve_checkpoints
from activation_server.randomness import derive_key
from activation_server.storage.digests import digest_json
from activation_server.stream.fingerprint import fingerprint_of
from activation_server.stream.interface import Description, Report
from activation_server.stream.live import LiveStream
from activation_server.stream.memory_plan import (
    HOST,
    PROCESS,
    Needs,
    check_gpus,
    check_host,
    harvest_needs,
    out_of_memory_explained,
    process_needs,
)
from activation_server.tokens.corpus import Corpus, open_corpus
from activation_server.tokens.vocabulary import Vocabulary, load_vocabulary

log = logging.getLogger(__name__)

_SAMPLED_SEQUENCES = 64
_MOST_ROUNDING = 0.1  # Of a row's norm. In bfloat16, GPT-2 and SmolLM2 are about 1% off, and Pythia-70M up to 30%.

Agree = Callable[[Callable[[], Calibration]], Calibration]
"""`agree(estimate)` returns the calibration to apply. Shard 0 calls `estimate()`, and the others wait for it."""


@out_of_memory_explained()
def set_up_live(
    config: Config,
    report: Report = lambda activity: None,
    buffers: int | None = None,
    shard: int = 0,
    agree: Agree = lambda estimate: estimate(),
    later_needs: Callable[[int], Needs] = lambda row_bytes: {},
) -> LiveStream:
    """`buffers` is by default one for each planned pass.

    `later_needs` is the host memory that the caller will add, so that too much is refused before any weights are read.
    """
    report("checking the models")
    checkpoints = resolve_checkpoints(config)
    plan = plan_harvest(config, checkpoints)
    config = with_model_batch_size(config, plan)
    buffer_device = find_device("buffer_device", config.buffer_device or str(plan.device))
    buffers, geometry = buffers or config.planned_passes, Geometry(config.capacity, config.rows_per_sequence)
    if plan.device.type == "cuda":  # Libraries that ask for the current device would make a CUDA context on GPU 0.
        torch.cuda.set_device(plan.device)
    needs = harvest_needs(config, plan, buffer_device, buffers)
    check_gpus(needs)
    check_host(process_needs() | needs[HOST] | later_needs(plan.layout.row_bytes))
    if geometry.span == 1:
        log.warning("The buffer holds no more than one sequence, so sequences are not mixed. Raise buffer_mult.")

    report("opening the data")
    vocabulary = load_vocabulary(config, checkpoints)
    corpus = open_corpus(config, vocabulary, shard)
    config = config.model_copy(update={"packing": corpus.packing})
    _check_one_batch(config, corpus)
    sample = corpus.train.get(0)
    log.info("The first sequence, from %s, begins %r", sample.source, vocabulary.decode(sample.ids[:64]))
    if vocabulary.others:
        _log_served_shares(vocabulary, corpus)
    fingerprint = fingerprint_of(config, checkpoints, corpus)
    norm_rows = config.batch_size * config.norm_batches
    saved = config.state_dir / "factors" / f"{digest_json([corpus.cache_name, fingerprint])}-{norm_rows}.json"
    prepare_folder(saved)

    needs, before = harvest_needs(config, plan, buffer_device, buffers), process_needs()  # With the tokenizer now.
    check_host(before | needs[HOST] | later_needs(plan.layout.row_bytes))

    report("loading the weights")
    harvester = Harvester(config, plan)
    if (error := harvester.rounding_error) > _MOST_ROUNDING:
        log.warning(
            "In bfloat16, the activations would be %.0f%% off, so the models are loaded again in float32. "
            'To save this step, set dtype = "float32". To accept the error, set dtype = "bfloat16".',
            100 * error,
        )
        corpus.close()
        del harvester
        gc.collect()  # A model's hooks refer to the model.
        torch.cuda.empty_cache()
        return set_up_live(config.model_copy(update={"dtype": "float32"}), report, buffers, shard, agree, later_needs)
    pool = BufferPool(buffers, geometry.slots, plan.layout.width, buffer_device)
    calibration = agree(lambda: load_or_estimate(saved, lambda: calibrate(config, harvester, corpus.train, report)))
    factors = calibration.factors(config.normalize, plan.site_name)
    for site, (norm, factor) in enumerate(zip(calibration.mean_norms, factors, strict=True)):
        width = plan.layout.widths[site]
        log.info("At %s: width %d, mean norm %.5g, factor %.9g", plan.site_name(site), width, norm, factor)
        if (spread := calibration.norm_spread(site)) > 1:
            log.warning("%s", _massive_rows(config, plan.site_name(site), spread))
    for pair in calibration.identical_sites:
        log.warning("%s and %s are identical in every row sampled.", *map(plan.site_name, pair))

    scale = plan.layout.spread(factors).numpy()
    description = Description(
        sites=plan.sites,
        layout=plan.layout,
        batch_size=config.batch_size,
        factors=factors,
        mean=(np.concatenate(calibration.mean) * scale).astype(np.float32),
        std=(np.concatenate(calibration.std) * scale).astype(np.float32),
        fingerprint=fingerprint,
        config=config.model_dump(
            mode="json", exclude_none=True, exclude={"state_dir", "prompt_cache", "prompt_cache_bytes"}
        ),
    )
    scaler = Scaler(plan.layout, factors, calibration.norm_limits, plan.device)
    # With one seed, the shards' pages would come in runs that hold the same positions in the same order.
    seed = derive_key(config.seed, "shard", shard) if shard else config.seed
    own = max(before[PROCESS], process_needs()[PROCESS] - needs[HOST].get("weights", 0))
    host_needs = {PROCESS: own, **needs[HOST]}
    return LiveStream(config, description, corpus, vocabulary, harvester, scaler, pool, seed, host_needs)


def _log_served_shares(vocabulary: Vocabulary, corpus: Corpus) -> None:
    sample = next(forward_batches(corpus.train, _SAMPLED_SEQUENCES))
    rows = sum(int(sequence.keep.sum()) for sequence in sample)
    read = np.sum([[len(ids) for ids, _ in sequence.tokenizations] for sequence in sample], axis=0)
    shares = (f"{rows / count:.1%} for {own.model!r}" for own, count in zip(vocabulary.by_model, read, strict=True))
    log.info(
        "The models have different tokenizers, so a row is a place where each has just finished a token. In the first "
        "%d sequences, the share of a model's tokens that is served is %s.",
        *(len(sample), " and ".join(shares)),
    )


def _massive_rows(config: Config, site: str, spread: float) -> str:
    remedy = "lower outlier_ratio" if config.outlier_ratio else "set outlier_ratio = 10"
    return (
        f"At {site}, a few massive rows carry much of the mean norm: the norms' standard deviation is {spread:.1f} "
        "times their mean. So a batch's mean norm will swing, and those rows will dominate a squared error. "
        f"To leave them out, {remedy}. That makes it another stream."
    )


def _check_one_batch(config: Config, corpus: Corpus) -> None:
    if config.epochs == "forever" or config.shards > 1:  # No shard knows the total, so trainers are told.
        return
    rows = 0
    for (sequence,) in forward_batches(corpus.train, 1):
        rows += int(sequence.keep.sum())
        if rows * config.epochs >= config.batch_size:
            return
    raise InputError(
        f"The data gives {rows} rows in each of {config.epochs} epochs, which is less than one batch of "
        f"{config.batch_size}. Add data, or lower batch_size."
    )
