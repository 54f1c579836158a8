import pytest

pytest_plugins = ["tests.devices", "tests.nvrtc"]

# A GPU host with no network may lack these, and the GPU tests of the kernels need none of them.
_MAY_BE_MISSING = ("z3", "tornado", "xgboost")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """When only the GPU tests are asked for, skip a file that needs a missing package."""
    report, option = (yield), collector.config.option
    if report.failed and "gpu" in f"{option.keyword} {option.markexpr}":
        for name in _MAY_BE_MISSING:
            if f"No module named '{name}'" in report.longreprtext:
                report.outcome = "skipped"
                report.longrepr = str(collector.path), 1, f"Skipped: {name} is not installed"
                break
    return report
