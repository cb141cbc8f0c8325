"""How much of the workers' time each tenant has had lately, compared with its fair share."""

import math
from dataclasses import dataclass

from disagg.router.scheduling.routed import RoutedRequest
from disagg.router.tenants import DEFAULT_TENANT, Tenant

_MEMORY_S = 20.0  # earlier use fades with this time constant
_ACTIVE_S = 300.0  # a tenant keeps its claim to a share for this long after its last request or token


@dataclass(slots=True)
class _Account:
    weight: float
    idle_s: float = 0.0
    used_s: float = 0.0


class Shares:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._used_s = self._weight = 0.0  # summed over the accounts
        self._ticked_at = math.nan

    def charge(self, tenant: Tenant, seconds: float) -> None:
        account = self._accounts.get(tenant.name) or self._open(tenant)
        account.used_s, account.idle_s = account.used_s + seconds, 0.0
        self._used_s += seconds

    def charge_for_output(self, request: RoutedRequest) -> None:
        """Each new token costs its part of a step, on a worker that is full of requests like this one."""
        if request.placement and (new := len(request.output) - request.num_charged):
            worker, context, request.num_charged = request.placement.decode, request.num_tokens, len(request.output)
            batch = max(worker.largest_batch(context), 1)
            self.charge(request.group.tenant, new * worker.step_time.seconds(batch, batch * context) / batch)

    def on_arrival(self, tenant: Tenant) -> None:
        """A new request has its tenant's latest weight."""
        account = self._accounts.get(tenant.name) or self._open(tenant)
        self._weight += tenant.weight - account.weight
        account.weight, account.idle_s = tenant.weight, 0.0

    def level(self, tenant: Tenant) -> float:
        """The tenant's recent use for each unit of its weight. Serving the lowest level first makes them equal."""
        account = self._accounts.get(tenant.name)
        return account.used_s / account.weight if account else 0.0

    def is_over_share(self, tenant: Tenant) -> bool:
        """A tenant that is alone counts as over its share, so that another's first request goes ahead."""
        if len(self._accounts) <= 1:
            return tenant is not DEFAULT_TENANT
        return self.level(tenant) * self._weight > self._used_s

    def on_tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = now - self._ticked_at if now > self._ticked_at else 0.0, now
        for account in self._accounts.values():
            account.used_s *= math.exp(-elapsed_s / _MEMORY_S)
            account.idle_s += elapsed_s
        self._accounts = {name: account for name, account in self._accounts.items() if account.idle_s < _ACTIVE_S}
        self._used_s = sum(account.used_s for account in self._accounts.values())
        self._weight = sum(account.weight for account in self._accounts.values())

    def _open(self, tenant: Tenant) -> _Account:
        self._accounts[tenant.name] = account = _Account(tenant.weight)
        self._weight += tenant.weight
        return account
