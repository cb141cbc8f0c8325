"""What placement is told about a request and about the cluster."""

import math
from collections.abc import Container
from dataclasses import dataclass

from disagg.protocol.sampling import ORDINARY_RANK, Rank
from disagg.router.cluster.prefixes import HashChains
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.targets import Targets

PATIENCE = 5  # a late request lets others pass until it has waited this many first-token targets, and is then overdue
YIELDS_FOR = 60  # first-token targets, for which a prompt that is not cached lets those that are go ahead


@dataclass(frozen=True, slots=True)
class RequestFeatures:
    known_tokens: int  # the prompt, and the output so far
    max_total_tokens: int  # the prompt, and the longest output that is allowed
    output_tokens: float  # a guess at how many are still to come
    chains: HashChains
    waited_s: float = 0.0
    yields_s: float = 0.0  # for how long it lets cached conversations go ahead
    weights_id: str | None = None  # a reply that has begun must stay on the same weights
    failed_on: frozenset[str] = frozenset()  # workers to try last
    beside: str | None = None  # the decode worker that has just prefilled the same prompt for the first choice
    has_siblings: bool = False  # its client's request has other choices or prompts
    ran_on: str | None = None  # the worker of its last attempt, which has the KV of its output too
    barred: Container[WorkerView] = ()  # workers that are kept for other requests
    rank: Rank = ORDINARY_RANK
    passes: float = 0.0  # the share of the workers' queued prompts that its rank lets it go ahead of
    is_outranked: bool = False  # requests of a better rank are about, and it must not slow them past their target
    outranks: bool = False  # requests of a worse priority or share are about, so it yields to no cached conversation


@dataclass(frozen=True, slots=True)
class ClusterState:
    remote_prefill: str
    targets: Targets
    usual_output_tokens: float
    long_prompt_tokens: int  # nine in ten recent prompts are no longer than this
    now: float
    short_output_tokens: float = math.inf  # nineteen in twenty recent replies are no shorter than this
    busy_share: float = 0.0  # of recent requests, those whose decode worker had prompts to compute
    num_workers: int = 1
    is_conversational: bool = False  # for most recent requests, some worker held over half of the prompt
