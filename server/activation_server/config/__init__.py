"""The settings of a stream, and how a file and flags become them."""

from activation_server.config.data import Source
from activation_server.config.stream import Config, Model

__all__ = ["Config", "Model", "Source"]
