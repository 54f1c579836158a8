"""The Relax stage: what each operator means."""
