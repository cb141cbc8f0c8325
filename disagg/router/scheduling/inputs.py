"""What placement is told about a request and about the cluster."""

from dataclasses import dataclass

from disagg.protocol.sampling import ORDINARY_RANK, Rank
from disagg.router.cluster.prefixes import HashChains
from disagg.router.scheduling.targets import Targets


@dataclass(frozen=True, slots=True)
class RequestFeatures:
    known_tokens: int  # the prompt, and the output so far
    max_total_tokens: int  # the prompt, and the longest output that is allowed
    output_tokens: float  # a guess at how many are still to come
    chains: HashChains
    waited_s: float = 0.0
    weights_id: str | None = None  # a reply that has begun must stay on the same weights
    failed_on: frozenset[str] = frozenset()  # workers to try last
    beside: str | None = None  # the decode worker that has just prefilled the same prompt for the first choice
    rank: Rank = ORDINARY_RANK
    passes: float = 0.0  # the share of the workers' queued prompts that its rank lets it go ahead of
    is_outranked: bool = False  # requests of a better rank are about, and it must not slow them past their target


@dataclass(frozen=True, slots=True)
class ClusterState:
    remote_prefill: str
    targets: Targets
    usual_output_tokens: float
    long_prompt_tokens: int  # nine in ten recent prompts are no longer than this
    now: float
