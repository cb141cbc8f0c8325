"""Simulated tenants that offer a cluster far more than it can serve, under the real queue and placement."""

import random
from statistics import fmean
from typing import NamedTuple

from disagg.bench.load.workload import Arrival
from disagg.bench.sim.simulation import Simulation
from disagg.router.scheduling.dispatch import QUEUE_IS_FULL
from disagg.router.scheduling.routed import ChoiceGroup
from disagg.router.tenants import DEFAULT_TENANT, Tenant


class Source(NamedTuple):
    """One tenant's traffic. Arrivals are Poisson, and lengths are within 90% of those given."""

    name: str
    rate: float
    prompt: int
    output: int
    weight: float = 1.0
    priority: int = 0


class Contention(Simulation):
    """With `is_fair` false, everyone is one tenant, as on a router that has no tenants file."""

    def __init__(self, setting, prefill, decode, sources, seconds, is_fair=True, queue_limit=512):
        rng, drawn = random.Random(0), []
        for source in sources:
            at_s = 0.0
            while (at_s := at_s + rng.expovariate(source.rate)) < seconds:
                lengths = [max(round(n * rng.uniform(0.1, 1.9)), 2) for n in (source.prompt, source.output)]
                drawn.append((Arrival(at_s, *lengths), source))
        drawn.sort(key=lambda pair: pair[0].at_s)
        super().__init__(setting, "auto" if prefill else "colocated", fmean(a.prompt_tokens for a, _ in drawn))
        self.send_all([arrival for arrival, _ in drawn])
        self.sources, self.seconds = [source for _, source in drawn], seconds
        self._tenants = {
            s: Tenant(name=s.name, keys=[], weight=s.weight) if is_fair else DEFAULT_TENANT for s in sources
        }
        for router in self.routers.values():
            router.max_queued_requests = queue_limit
        self.resize("prefill", prefill)
        self.resize("decode", decode)
        while self.clock.now < seconds:
            self.clock.advance()

    def _submit(self, router, request):
        source = self.sources[int(request.id)]
        request.group = ChoiceGroup(self._tenants[source], source.priority)
        if router.admits(request.group, 1):
            router.submit(request, self.clock.now)
        else:
            request.deliver(QUEUE_IS_FULL)

    def _next(self, interval_s):
        return self.clock.now + interval_s

    def _of(self, name):
        return [
            outcome for outcome, source in zip(self.outcomes, self.sources, strict=True) if name in (None, source.name)
        ]

    def good_share(self, name, last_s=10.0):
        """Of a tenant's requests that arrived before the last seconds. One that was shed or is unfinished is a miss."""
        due = [outcome for outcome in self._of(name) if outcome.due_s < self.seconds - last_s]
        return fmean(outcome.last_s > 0 and outcome.meets(self._setting.targets) for outcome in due)

    def work_s(self, name=None):
        """The device's time that the requests which finished after the first quarter of the run would take at best."""
        profile, total = self._setting.profile, 0.0
        for outcome in self._of(name):
            if outcome.last_s > self.seconds / 4:
                context = outcome.prompt_tokens + outcome.output_tokens / 2
                batch = min(profile.max_num_seqs, profile.capacity_tokens / context)
                total += profile.step_time.compute_seconds(0, outcome.prompt_tokens)
                total += outcome.output_tokens * profile.step_time.seconds(batch, batch * context) / batch
        return total
