"""Lets Ctrl-C through a build.

A build calls Python from C++, and TVM's FFI turns each exception whose class it does not know into
a RuntimeError. A KeyboardInterrupt would lose its class, and be handled as the failure of a pass.
"""

import tvm_ffi


def keep_keyboard_interrupt() -> None:
    tvm_ffi.register_error(KeyboardInterrupt)
