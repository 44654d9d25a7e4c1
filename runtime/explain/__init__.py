"""Compiles a function without running it, and reports what the compiled program does.

api          `shunter.explain`
targets      devices that are not present
compiling    from a function and its arguments to a compiled program
calls        the kernels and callbacks in it, as `runtime/hlo` reads it
collectives  its traffic between devices
findings     what deserves attention
report       the result, as tables and as a web page
"""
