import functools

import pytest

from tvm_passes.autotune import runners, search
from tvm_passes.execution.pool import Pool


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    """Share workers between runs in this process: starting one takes longer than most tests."""
    pools = []

    @functools.cache
    def shared(device):
        pools.append(pool := Pool(device.use_this_process))
        pool.close = lambda: None
        return pool

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runners, "Pool", lambda setup: shared(setup.__self__))
        yield
    for pool in pools:
        Pool.close(pool)


@pytest.fixture(scope="module", autouse=True)
def small_population(request):
    """A few candidates serve most tests, and drawing a whole population takes a second."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_search.py":
            patch.setattr(search, "_POPULATION", search.BATCH)
        yield
