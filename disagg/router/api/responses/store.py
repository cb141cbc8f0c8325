"""Responses in Valkey or Redis.

key     disagg:response:DIGEST     DIGEST covers the owner and the response's id, so no other owner can name it
value   a hash of these fields:
        version     the format's version
        response    the response as it was sent, as JSON
        input       the items before its output, with those of earlier responses, as JSON
        ITEM_ID     each item of its output, as JSON

An entry holds its whole conversation, so it stays usable when the entries before it expire or are deleted.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import Any

from disagg.config.errors import DisaggError
from disagg.router.errors import ApiError

logger = logging.getLogger(__name__)

FORMAT_VERSION = b"1"
TIMEOUT_S = 3.0


class ResponseStore:
    """It connects when it is first used. Its methods raise `ApiError` if the server fails or is slow."""

    def __init__(self, url: str, ttl_s: int) -> None:
        try:
            from redis.asyncio import BlockingConnectionPool, Redis
            from redis.asyncio.retry import Retry
            from redis.backoff import NoBackoff
        except ImportError:
            raise DisaggError("--response-store needs a client: pip install 'disagg[store]'") from None
        try:
            # The one retry replaces a connection that the server closed while it was idle.
            pool = BlockingConnectionPool.from_url(re.sub("^valkey", "redis", url), retry=Retry(NoBackoff(), 1))
            pool.make_connection()  # which is what checks the URL's options
        except (ValueError, TypeError):  # whose message may quote the password
            forms = "redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss:// or unix://"
            raise DisaggError(f"--response-store must be like {forms}") from None
        self._client, self._ttl_s = Redis(connection_pool=pool), ttl_s

    async def put(self, owner: str, response_id: str, fields: Mapping[str, bytes]) -> None:
        async with self._transaction() as batch:
            batch.hset(key := _key(owner, response_id), mapping={"version": FORMAT_VERSION, **fields})
            await batch.expire(key, self._ttl_s).execute()

    async def get(self, owner: str, wanted: Sequence[tuple[str, str]]) -> list[bytes | None]:
        """Look up fields, each given as a response's id and the field's name. One that is not there is None."""
        async with self._transaction() as batch:
            for response_id, name in wanted:
                batch.hmget(_key(owner, response_id), "version", name)
            found = await batch.execute()
        if any(version not in (None, FORMAT_VERSION) for version, _ in found):
            raise ApiError(409, "that response was stored in another release's format: send the whole conversation")
        return [value for _, value in found]

    async def delete(self, owner: str, response_id: str) -> bool:
        """Return whether the response was there."""
        async with self._transaction() as batch:
            (count,) = await batch.unlink(_key(owner, response_id)).execute()
        return count > 0

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Any]:
        try:
            async with asyncio.timeout(TIMEOUT_S), self._client.pipeline() as batch:
                yield batch
        except Exception as error:  # only its class is logged, since its message may quote a conversation
            logger.warning("the response store failed: %s", type(error).__name__)
            raise ApiError(503, "the response store cannot be used at present: try again shortly") from None


def _key(owner: str, response_id: str) -> str:
    return "disagg:response:" + sha256(f"{owner}/{response_id}".encode(errors="replace")).hexdigest()
