"""The demo pair against SAELens in float32, on a CPU where the harvest benchmark runs in bfloat16."""

from benchmarks.harvest import DTYPE_NAME, OURS, against_sae_lens, random_tokens, sae_lens_both_ways, serving
from benchmarks.measure import line, take_turns

TIMED_SEQUENCES = 2


def run(rounds: int) -> list[str]:
    if DTYPE_NAME == "float32":
        return ["This CPU has no instructions for bfloat16, so the part `harvest` runs in float32."]
    tokens = random_tokens()
    with serving(tokens, "float32", TIMED_SEQUENCES) as (_, turns):
        peers = sae_lens_both_ways(tokens, "float32", TIMED_SEQUENCES)
        rates = take_turns({OURS: lambda: turns.rows_per_second(1), **peers}, rounds)
    return [*(line(name, rate, ",.0f", "rows/s") for name, rate in rates.items()), against_sae_lens(rates, "float32")]
