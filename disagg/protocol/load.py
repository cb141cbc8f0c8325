"""The few series by which a worker tells routers how busy it is."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

LOAD_PATH = "/metrics/load"

WAITING = "disagg_requests_waiting"
RUNNING = "disagg_requests_running"
BACKLOG = "disagg_backlog_tokens"
BLOCKS = "disagg_kv_blocks"


@dataclass(frozen=True, slots=True)
class Load:
    requests: float = 0
    backlog_tokens: float = 0
    kv_usage: float = 0  # the share of the pool that is held

    @classmethod
    def parse(cls, exposition: str) -> "Load":
        """Raises ValueError or KeyError for text that lacks the series."""
        families = {family.name: family.samples for family in text_string_to_metric_families(exposition)}
        blocks = {sample.labels["state"]: sample.value for sample in families[BLOCKS]}
        return cls(
            requests=sum(sample.value for sample in families[WAITING] + families[RUNNING]),
            backlog_tokens=sum(sample.value for sample in families[BACKLOG]),
            kv_usage=(blocks["active"] + blocks["leased"]) / (sum(blocks.values()) or 1),
        )
