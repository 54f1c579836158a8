from tvm.script import tirx as T


@T.prim_func
def in_tirx_dialect(A: T.Buffer((256,), "float32"), B: T.Buffer((256,), "float32")):
    T.device_entry()
    block = T.cta_id([2])
    thread = T.thread_id([128])
    B[block * 128 + thread] = A[block * 128 + thread] + T.float32(1)
