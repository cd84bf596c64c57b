"""The status as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from activation_client.v1 import activations_pb2 as pb
from activation_server.errors import printable


def registry_of(get_status: Callable[[], pb.GetStatusResponse]) -> CollectorRegistry:
    """`get_status` is called from the HTTP server's threads."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(get_status))
    return registry


class _StatusCollector(Collector):
    def __init__(self, get_status: Callable[[], pb.GetStatusResponse]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        trainers = {(trainer.name, str(trainer.id)): trainer for trainer in status.trainers}
        passes = {(str(index),): pass_ for index, pass_ in enumerate(status.passes)}
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        causes = ("harvester", "wire", "trainer")

        yield _metric(gauge, "ready", "1 once models and factors are ready.", [], {(): status.state == "serving"})
        yield _metric(counter, "harvested_rows", "Rows through the models.", [], {(): status.harvested_rows})
        yield _metric(counter, "sent_rows", "Rows sent to all trainers.", [], {(): status.sent_rows})
        dropped = {(cause,): count for cause, count in status.dropped.items()}
        yield _metric(counter, "dropped", "Rows, tokens and documents left out.", ["cause"], dropped)
        memory = {(device,): size for device, size in status.memory_bytes.items()}
        yield _metric(gauge, "memory_bytes", "Memory in use.", ["device"], memory)
        verdict = {(cause,): status.bottleneck == cause for cause in causes}
        yield _metric(gauge, "bottleneck", "1 for what limits the rate.", ["cause"], verdict)
        yield _metric(gauge, "trainers", "Connected trainers.", [], {(): len(trainers)})
        fills = {key: pass_.buffer_fill for key, pass_ in passes.items()}
        yield _metric(gauge, "buffer_fill_ratio", "How full each pass's buffer is.", ["pass"], fills)
        rows = {key: trainer.position.row for key, trainer in trainers.items()}
        yield _metric(gauge, "trainer_position_rows", "Rows before each trainer.", ["name", "id"], rows)
        lags = {key: trainer.lag_rows for key, trainer in trainers.items()}
        yield _metric(gauge, "trainer_lag_rows", "Rows behind the harvest.", ["name", "id"], lags)


def _metric(
    family: type[CounterMetricFamily | GaugeMetricFamily], name: str, help: str, labels: list[str], values: dict
) -> Metric:
    metric = family(f"activation_server_{name}", help, labels=labels)
    for label_values, value in values.items():
        metric.add_metric([printable(label) for label in label_values], float(value))
    return metric
