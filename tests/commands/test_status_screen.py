"""The status as a person sees it."""

import pytest
from rich.cells import cell_len

from activation_client.v1 import activations_pb2 as pb
from activation_server.commands.status_screen import screen
from activation_server.units import format_count, format_seconds

Status = pb.GetStatusResponse


def busy_server(n_trainers=8):
    """A sweep with long names, and with something to say on every topic."""

    def trainer(number, **fields):
        name = f"gemma-2-2b-交差-crosscoder-lr=5e-5-latents=65536-l1={number}"
        position = pb.Position(row=1_234_567_890)
        return Status.Trainer(name=name, position=position, lag_rows=345_678, rows_per_second=98_765, **fields)

    progress = {"share_done": 0.999, "seconds_left": 12_000, "bottleneck": "other trainers"}
    return Status(
        state="serving",
        bottleneck="harvester",
        models=["google/gemma-2-2b", "/scratch/projects/interpretability/checkpoints/gemma-2-2b-tuned/step-12000"],
        hooks=[f"blocks.{number}.hook_resid_pre" for number in range(26)],
        sources=[
            {"name": f"/scratch/corpora/{'long/' * 20}{name}", "rows": 1, "share": 0.5} for name in ("web", "chat")
        ],
        roles=[{"name": "text", "rows": 1, "share": 1}],
        epoch_rows=1_235_000_000,
        dropped={f"documents_with_fault_{number}": 1000 for number in range(9)},
        memory_bytes={"host": 1 << 34, "cuda:0": 1 << 35},
        passes=[{"first_row": 1_234_000_000, "end_row": 1_234_567_890, "trainers": 1}] * 8,
        evaluations=[{"name": "probe", "done": 12, "sequences": 64}],
        trainers=[trainer(number, waiting="filling the buffer, 40%", **progress) for number in range(n_trainers)],
        departed=[trainer(number, finished=True, seconds_gone=200) for number in range(100, 110)],
    )


def test_eight_trainers_with_long_names_fit_a_small_terminal_and_can_be_told_apart():
    lines = screen(busy_server(), columns=80, lines=23)
    text = "\n".join(lines)

    assert len(lines) <= 23 and max(map(cell_len, lines)) <= 80
    for number, line in enumerate(lines[-8:]):
        name, *cells = line.split()
        assert name.startswith("gemma") and name.endswith(f"l1={number}")
        assert cells == ["1.23G", "346k", "98.8k", "99%", "3h20m", "other", "trainers"]
    for words in ("step-12000", "/web 50%", "about 1.24G rows, repeated forever", "probe (12 of 64 sequences)"):
        assert words in text
    assert "l1=100 finished 3m20s ago" in text and "8 trainers: filling the buffer, 40%" in text


@pytest.mark.parametrize(("columns", "lines"), [(80, 23), (70, 20), (120, 40), (300, 70)])
def test_what_does_not_fit_is_counted_or_marked(columns, lines):
    shown = screen(busy_server(n_trainers=100), columns, lines)
    n_listed = sum("other trainers" in line for line in shown)

    assert len(shown) <= lines and max(map(cell_len, shown)) <= columns
    assert shown[-1] == f"and {100 - n_listed} more"
    assert next(line for line in shown if line.startswith("hooks")).endswith(" …")


def test_with_no_limits_nothing_is_shortened():
    status = busy_server(n_trainers=100)
    text = "\n".join(screen(status))

    assert "…" not in text and text.count("1,234,567,890  345,678  98,765") == 100
    assert all(each.name in text for each in [*status.trainers, *status.sources, *status.departed])


def test_counts_and_times_are_rounded_as_people_would():
    counts = {0: "0", 9_999: "9,999", 12_345: "12.3k", 999_600: "1M", 400_000_000: "400M"}
    times = {0.9: "0s", 65: "1m05s", 3600: "1h00m", 2 * 86_400 + 4 * 3600: "2d04h"}

    assert {count: format_count(count) for count in counts} == counts
    assert {seconds: format_seconds(seconds) for seconds in times} == times
