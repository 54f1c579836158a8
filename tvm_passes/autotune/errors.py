"""How tuning fails: a whole run, or one trial."""


class TuningError(RuntimeError):
    """The run cannot go on. Every finished trial is stored."""


class TrialFailed(Exception):
    """One build or run failed. That costs the trial, and nothing else."""
