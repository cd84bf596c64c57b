"""`activation-server tokens`"""

import argparse

from activation_server.commands.settings import config_from
from activation_server.tokens.report import report_tokens


def run(arguments: argparse.Namespace) -> None:
    report_tokens(config_from(arguments), arguments.out, arguments.min_count, arguments.max_sequences)
