"""The status as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from activation_server.errors import printable
from activation_server.rpc.status import Status


def registry_of(get_status: Callable[[], Status]) -> CollectorRegistry:
    """`get_status` is called from the HTTP server's threads."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(get_status))
    return registry


class _StatusCollector(Collector):
    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        yield from _of_the_server(status)
        yield from _of_the_stream(status)
        yield from _of_the_trainers(status)


def _of_the_server(status: Status) -> Iterator[Metric]:
    yield _metric(Gauge, "ready", "1 once models and factors are ready.", [], {(): status.state == "serving"})
    yield _metric(Counter, "harvested_rows", "Rows through the models.", [], {(): status.harvested_rows})
    yield _metric(Counter, "sent_rows", "Rows sent to all trainers.", [], {(): status.sent_rows})
    dropped = {(cause,): count for cause, count in status.dropped.items()}
    yield _metric(Counter, "dropped", "Rows, tokens and documents left out.", ["cause"], dropped)
    memory = {(device,): size for device, size in status.memory_bytes.items()}
    yield _metric(Gauge, "memory_bytes", "Memory in use.", ["device"], memory)
    verdict = {(cause,): status.bottleneck == cause for cause in ("harvester", "wire", "trainer")}
    yield _metric(Gauge, "bottleneck", "1 for what limits the rate.", ["cause"], verdict)
    fills = {(str(index),): pass_.buffer_fill for index, pass_ in enumerate(status.passes)}
    yield _metric(Gauge, "buffer_fill_ratio", "How full each pass's buffer is.", ["pass"], fills)
    yield _metric(Gauge, "evaluations", "Evaluations that are running.", [], {(): len(status.evaluations)})


def _of_the_stream(status: Status) -> Iterator[Metric]:
    names = (status.models, status.hooks, [source.name for source in status.sources])
    stream = {tuple(map(", ".join, names)): 1} if status.models else {}
    yield _metric(Gauge, "stream_info", "What is served.", ["models", "hooks", "data"], stream)
    sources = {(source.name, str(index)): source.rows for index, source in enumerate(status.sources)}
    yield _metric(Counter, "source_rows", "Rows served from each source.", ["source", "index"], sources)
    roles = {(role.name,): role.rows for role in status.roles}
    yield _metric(Counter, "role_rows", "Rows served of each role.", ["role"], roles)
    epoch = {(str(status.epoch_is_exact).lower(),): status.epoch_rows} if status.HasField("epoch_rows") else {}
    yield _metric(Gauge, "epoch_rows", "Rows in an epoch, once that can be estimated.", ["exact"], epoch)


def _of_the_trainers(status: Status) -> Iterator[Metric]:
    trainers, key = {(trainer.name, str(trainer.id)): trainer for trainer in status.trainers}, ["name", "id"]
    yield _metric(Gauge, "trainers", "Connected trainers.", [], {(): len(trainers)})
    rows = {labels: trainer.position.row for labels, trainer in trainers.items()}
    yield _metric(Gauge, "trainer_position_rows", "Rows before each trainer.", key, rows)
    lags = {labels: trainer.lag_rows for labels, trainer in trainers.items()}
    yield _metric(Gauge, "trainer_lag_rows", "Rows behind the harvest.", key, lags)
    done = {labels: trainer.share_done for labels, trainer in trainers.items() if trainer.HasField("share_done")}
    yield _metric(Gauge, "trainer_done_ratio", "The share of its rows that each trainer has had.", key, done)
    left = {labels: trainer.seconds_left for labels, trainer in trainers.items() if trainer.HasField("seconds_left")}
    yield _metric(Gauge, "trainer_left_seconds", "Time left at each trainer's present rate.", key, left)
    gone = {(each.name, "finished" if each.finished else "left"): each.seconds_gone for each in status.departed}
    yield _metric(Gauge, "trainer_gone_seconds", "Time since a trainer finished or left.", ["name", "outcome"], gone)


def _metric(family: type[Counter | Gauge], name: str, help: str, labels: list[str], values: dict) -> Metric:
    metric = family(f"activation_server_{name}", help, labels=labels)
    for label_values, value in values.items():
        metric.add_metric([printable(label) for label in label_values], float(value))
    return metric
