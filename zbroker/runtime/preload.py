"""Imports, before the fork, the modules that workers use on demand: an import fails once descriptors are exhausted."""

import codecs
import time

from zbroker.config.settings import Settings

_CODECS = ("ascii", "idna", "latin-1", "unicode_escape", "utf-16-be", "utf-8-sig")


def preload_modules(settings: Settings) -> None:
    import concurrent.futures.thread  # noqa: F401  # for password hashing
    import difflib  # noqa: F401  # for suggestions in error messages

    import cronsim  # noqa: F401

    import zbroker.management.service
    import zbroker.model.selector.parser

    if settings.workers > 1:  # a single worker does not need it, and starts faster without it
        import zbroker.process.zeromq  # noqa: F401
    for codec_name in _CODECS:
        codecs.lookup(codec_name)
    time.tzset()
