"""How a tuning run fails."""


class TuningError(RuntimeError):
    """The run cannot go on. Every finished trial is stored."""


def machine_failed(cause: object) -> TuningError:
    return TuningError(
        f"the machine has failed, and no candidate is to blame: {cause}. "
        "Finished trials are kept; run again to go on"
    )
