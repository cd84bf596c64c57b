"""The settings of a stream, and how a file and flags become them."""

from activation_server.config.schema import Config, Model, RelayConfig, ReplayConfig, ServingConfig, Source

__all__ = ["Config", "Model", "RelayConfig", "ReplayConfig", "ServingConfig", "Source"]
