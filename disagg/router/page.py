"""The page at `/`."""

from aiohttp import web

PAGE_PATHS: tuple[str, ...] = ()  # they hold no secret, and so need no API key


def add_page(app: web.Application) -> None:
    pass
