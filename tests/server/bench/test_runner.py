import asyncio
import time
from types import SimpleNamespace

from server.bench.runner import _Contender, _settle
from server.settings.cache import CacheSettings


def test_no_side_is_timed_before_work_that_another_has_put_off_is_done():
    starts = time.monotonic() + CacheSettings.of({}).cache_write_delay
    server = SimpleNamespace(cpu_seconds=lambda: min(max(time.monotonic() - starts, 0), 1))

    asyncio.run(_settle([_Contender("forerun", None, server)]))

    assert server.cpu_seconds() == 1
