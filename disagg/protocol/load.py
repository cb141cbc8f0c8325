"""The few series by which a worker tells routers how busy and how fast it is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from disagg.protocol.step_time import StepTime

LOAD_PATH = "/metrics/load"

_GAUGES = {
    "waiting": ("disagg_requests_waiting", "Sequences that wait for room, or for their KV."),
    "running": ("disagg_requests_running", "Sequences in the batch."),
    "context_tokens": ("disagg_context_tokens", "Tokens of all the sequences here."),
    "backlog_s": ("disagg_backlog_seconds", "Predicted time until the prompts in hand are computed."),
    "link_bytes_a_second": ("disagg_kv_transfer_bytes_per_second", "Of recent hand-offs. 0 if there were none."),
    "link_backlog_bytes": ("disagg_kv_transfer_backlog_bytes", "KV that hand-offs under way have yet to move."),
}
_SPEEDUP = "disagg_speculation_speedup"
_RATES, RATED_TIERS = "disagg_kv_load_bytes_per_second", ("host", "disk", "peer")
_BLOCKS, _STATES = "disagg_kv_blocks", ("free", "cached", "active", "leased")
_STEP, _KNEE = "disagg_step_model_seconds", "disagg_step_model_knee_tokens"
_TERMS = ("base", "early_token", "token", "context", "pair", "curve")


def scrape_interval_s(workers: int) -> float:
    """Each worker is scraped ten times a second, up to 300 scrapes a second in all, since each takes 0.4 ms."""
    return max(0.1, workers / 300)


@dataclass(frozen=True, slots=True)
class Load:
    step_time: StepTime
    waiting: float = 0
    running: float = 0
    context_tokens: float = 0
    backlog_s: float = 0
    link_bytes_a_second: float = 0
    link_backlog_bytes: float = 0
    blocks: dict[str, float] = field(default_factory=dict)  # by state
    speedup: float = 1.0
    load_rates: dict[str, float] = field(default_factory=dict)  # bytes a second into the pool, by tier, if measured

    def series(self) -> Iterator[Metric]:
        for attribute, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(name, description, getattr(self, attribute))
        blocks = GaugeMetricFamily(_BLOCKS, "The pool's blocks.", labels=["state"])
        for state in _STATES:
            blocks.add_metric([state], self.blocks.get(state, 0))
        yield blocks
        rates = GaugeMetricFamily(_RATES, "How fast prefixes come into the pool. 0 if unknown.", labels=["tier"])
        for tier in RATED_TIERS:
            rates.add_metric([tier], self.load_rates.get(tier, 0))
        yield rates
        terms = GaugeMetricFamily(_STEP, "The fitted cost of each term of a step's time.", labels=["term"])
        for term in _TERMS:
            terms.add_metric([term], getattr(self.step_time, f"{term}_s"))
        yield terms
        yield GaugeMetricFamily(_KNEE, "The tokens of a step that count as early.", self.step_time.knee_tokens)
        yield GaugeMetricFamily(_SPEEDUP, "How much faster streams run than a token a step would.", self.speedup)

    @classmethod
    def parse(cls, exposition: str) -> "Load":
        """Raises ValueError, KeyError or msgspec.DecodeError for text that lacks a series or makes no sense."""
        values = {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(exposition)
            for sample in family.samples
        }
        if not all(0 <= value < math.inf for value in values.values()):
            raise ValueError("a value is negative or not finite")
        terms = {f"{term}_s": values[_STEP, term] for term in _TERMS if (_STEP, term) in values}
        return cls(
            step_time=msgspec.convert(terms | {"knee_tokens": values[_KNEE,]}, StepTime),
            blocks={state: values[_BLOCKS, state] for state in _STATES},
            speedup=values.get((_SPEEDUP,)) or 1.0,
            load_rates={tier: rate for tier in RATED_TIERS if (rate := values.get((_RATES, tier)))},
            **{attribute: values[name,] for attribute, (name, _) in _GAUGES.items()},
        )
