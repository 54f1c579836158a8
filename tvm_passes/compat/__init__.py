"""All that depends on how one version of TVM works inside, and not on its public interface.

Some files use what TVM keeps private: `splice`, `relax_hooks`, `dlight` and `scans` change its
pipelines, `cuda_module` and `cubin_export` read and write its stored modules, `rpc_server` changes
its server, and `private` calls its private functions. Most of the others each work around one of
its faults.
"""
