"""Building, running, counting and comparing kernels. Internal to the package."""
