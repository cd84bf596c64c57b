"""The config's keys as flags, and the demo that runs when there is no config."""

import argparse
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

from activation_server.config import Config
from activation_server.config.loading import read_file, validate

log = logging.getLogger(__name__)

_DEMO_SITES = {
    "models": ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    "hook_point": "blocks.15.hook_resid_pre",
}
# Small enough for the first batch to come within a minute on two cores.
_DEMO_SIZES = {"seq_len": 128, "batch_size": 512, "buffer_mult": 16, "norm_batches": 8, "epochs": "forever"}
# A few of the instruct model's rows have a hundred times the usual norm, and each would outweigh the rest of its batch.
_DEMO_FILTER = {"outlier_ratio": 10}
_METAVARS = {
    "models": "MODEL",
    "hook_point": "HOOK",
    "data": "PATH",
    "drop_token_ids": "ID",
    "chat_template": "FILE",
    "state_dir": "DIR",
    "prompt_cache": "DIR",
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a TOML file; with neither it nor --data, the demo runs")
    add_key_arguments(parser, "config keys, which override the file's", Config.model_fields)


def add_key_arguments(parser: argparse.ArgumentParser, title: str, keys: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for key in keys:
        field = Config.model_fields[key]
        options: dict[str, Any] = {"metavar": _METAVARS.get(key, "VALUE")}
        if field.annotation in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list or key == "normalize":
            options["nargs"] = "+"
        default = f" Default: {field.default}." if isinstance(field.default, str | int | float) else ""
        group.add_argument(flag(key), help=f"{field.description}{default}".replace("%", "%%"), **options)


def given_keys(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key in Config.model_fields if (value := getattr(arguments, key, None)) is not None}


def config_from(arguments: argparse.Namespace) -> Config:
    flags = given_keys(arguments)
    if flags.get("normalize") in (["none"], ["mean_norm"]):
        flags["normalize"] = flags["normalize"][0]
    if flags.get("outlier_ratio") == "none":
        flags["outlier_ratio"] = None
    if arguments.config:
        return validate(read_file(arguments.config) | flags)
    if "data" in flags:
        return validate(_DEMO_SITES | flags)
    log.info("No config and no --data, so this is the demo: Python's own documentation and source, repeated.")
    return demo_config(flags)


def demo_config(keys: dict[str, Any]) -> Config:
    from activation_server.sources.demo import demo_sources

    return validate(_DEMO_SITES | _DEMO_SIZES | _DEMO_FILTER | {"data": demo_sources()} | keys)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")
