"""Reaching a Prefect server: the user's, that of `rexflow up`, or else an embedded one.

Import Prefect only inside `connected`.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rexflow.core.errors import InputError, Problem
from rexflow.evaluation.context import Progress
from rexflow.prefect_support import compat
from rexflow.prefect_support.discovery import find_service
from rexflow.prefect_support.server import Address, embedded_server
from rexflow.prefect_support.settings import NO_TELEMETRY, prefect_home


@contextlib.contextmanager
def connected(progress: Progress) -> Iterator[None]:
    """In the block, Prefect talks to a server that answers. Blocks may be nested."""
    import_prefect()
    from prefect import settings

    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.no_temporary_server())
        stack.enter_context(_quiet_console())
        if not settings.get_current_settings().api.url:
            if service := find_service():
                progress.note(f"Using `rexflow up`, at {service.ui_url}.")
                address = Address(service.api_url, service.login)
            else:
                progress.note("Starting an embedded Prefect server.")
                address = stack.enter_context(embedded_server())
            stack.enter_context(talking_to(address))
        _check_server()
        yield


def has_standing_server() -> bool:
    """Whether the user has a server that outlives a command. Prefect is not loaded to find out."""
    return bool(os.environ.get("PREFECT_API_URL") or find_service())


@contextlib.contextmanager
def talking_to(address: Address) -> Iterator[None]:
    """In the block, Prefect talks to a server that rexflow started, past any proxy of the user's."""
    import_prefect()
    from prefect import settings

    own: dict[Any, Any] = {
        settings.PREFECT_API_URL: address.api_url,
        settings.PREFECT_API_AUTH_STRING: address.login,
    }
    unproxied = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(address.api_url).hostname]
    with (
        compat.no_temporary_server(),
        settings.temporary_settings(own),
        _variables(no_proxy=",".join(filter(None, unproxied))),
    ):
        try:
            yield
        finally:
            compat.send_what_is_queued()


def import_prefect() -> None:
    """Import Prefect. That would create ~/.prefect, so a user who has none gets rexflow's folder instead."""
    has_own = "PREFECT_HOME" in os.environ or (Path.home() / ".prefect").exists()
    with _variables(**NO_TELEMETRY, **({} if has_own else {"PREFECT_HOME": str(prefect_home())})):
        import prefect.context
        import prefect.main  # noqa: F401
    compat.make_events_obey_settings()
    compat.send_in_batches()
    compat.reuse_related_resources()


def _check_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        try:
            client.hello().raise_for_status()
        except Exception as error:
            what = f"the Prefect server cannot be used ({str(error).partition(chr(10))[0] or repr(error)})"
            remedy = "Start it, set PREFECT_API_AUTH_STRING for its login, or unset PREFECT_API_URL."
            raise InputError(Problem(str(client.api_url), what, remedy)) from None


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _quiet_console() -> Iterator[None]:
    """Keep Prefect's log off the terminal, where it would drown the progress. Its server still gets it."""
    levels = {handler: handler.level for handler in compat.console_handlers()}
    for handler in levels if not os.environ.get("REXFLOW_DEBUG") else ():
        handler.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
