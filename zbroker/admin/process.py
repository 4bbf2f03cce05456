"""Entry point of the admin process. The HTTP server is imported on the first connection, to save memory until then."""

import asyncio
import os

import uvloop

from zbroker.process.process_context import ProcessContext


def run_admin(context: ProcessContext) -> None:
    uvloop.run(_run_until_stopped(context))


async def _run_until_stopped(context: ProcessContext) -> None:
    loop = asyncio.get_running_loop()
    reload_event = asyncio.Event()
    stop_requested = context.start_control_listener(lambda _: reload_event.set())
    server_task = loop.create_task(_serve_on_first_connection(context, reload_event))
    await asyncio.wait([stop_requested, server_task], return_when=asyncio.FIRST_COMPLETED)
    if server_task.done():
        server_task.result()


async def _serve_on_first_connection(context: ProcessContext, reload_event: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    connection_event = asyncio.Event()
    for bound_listener in context.bound_listeners:
        loop.add_reader(bound_listener.socket.fileno(), connection_event.set)
    await connection_event.wait()
    for bound_listener in context.bound_listeners:
        loop.remove_reader(bound_listener.socket.fileno())

    # Importing aiohttp would load the system CA certificates twice (2 MiB), for an HTTP client that is unused here.
    os.environ["SSL_CERT_FILE"] = os.devnull
    from zbroker.admin.server import serve_http

    await serve_http(context, reload_event)
