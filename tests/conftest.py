pytest_plugins = ["tests.devices"]
