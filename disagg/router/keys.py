"""Which tenant an API key belongs to, according to `--api-key` and a tenants file that may change."""

import asyncio
import logging
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from disagg.config.errors import DisaggError
from disagg.router.tenants import DEFAULT_TENANT, Tenant, parse_tenants

logger = logging.getLogger(__name__)

_POLL_S = 0.5


def digest(key: str) -> str:
    """Keys are looked up by their digests, so that the time of a look-up reveals nothing of them."""
    return sha256(key.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(self, api_keys: list[str], tenants_file: str | None) -> None:
        self._api_keys, self._path = api_keys, Path(tenants_file).expanduser() if tenants_file else None
        self._tenant_of = dict.fromkeys(map(digest, api_keys), DEFAULT_TENANT)
        self.is_stale = False  # the file cannot be used as it is now, so an earlier version is in force
        self._content = self._read(self._path) if self._path else b""
        if self._path:
            self._load(self._path, self._content)

    @property
    def names(self) -> set[str]:
        return {tenant.name for tenant in self._tenant_of.values()} if self._path else {DEFAULT_TENANT.name}

    def tenant(self, key_digest: str) -> Tenant | None:
        """The key's tenant, or None if the key is refused."""
        return self._tenant_of.get(key_digest) if self._api_keys or self._path else DEFAULT_TENANT

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Reread the file when it changes. A change counts once it has lasted, since the file may be half written."""
        seen = self._content
        while self._path:
            await asyncio.sleep(_POLL_S)
            before, seen = seen, await asyncio.to_thread(self._read, self._path)
            if self._content != seen == before:
                self._content = seen
                try:
                    await asyncio.to_thread(self._load, self._path, seen)
                    self.is_stale = False
                    on_change()
                except DisaggError as error:
                    logger.error("%s. The tenants stay as they were.", error)
                    self.is_stale = True
        await asyncio.Future()

    @staticmethod
    def _read(path: Path) -> bytes | str:
        """The file's content, or the reason why it cannot be read."""
        try:
            return path.read_bytes()
        except OSError as error:
            return error.strerror or "unknown error"

    def _load(self, path: Path, content: bytes | str) -> None:
        if isinstance(content, str):
            raise DisaggError(f"--tenants-file {path} cannot be read: {content}")
        tenants, name = parse_tenants(path, content), DEFAULT_TENANT.name
        default = next((tenant for tenant in tenants if tenant.name == name), Tenant(name=name, keys=[]))
        by_key = dict.fromkeys(self._api_keys, default) | {key: tenant for tenant in tenants for key in tenant.keys}
        self._tenant_of = {digest(key): tenant for key, tenant in by_key.items()}
        logger.info("read %d tenants from %s", len(tenants), path)
