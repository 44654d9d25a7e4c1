"""One folder for each op: its public function, its reference and a file per backend.

`cute`, `fp8`, `matmul`, `norm` and `tpu` are no ops. They hold what several ops share.
"""
