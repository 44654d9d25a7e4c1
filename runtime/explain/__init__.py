"""Compiles a function without running it, and reports what the compiled program does.

api          `shunter.explain`
targets      devices that are not present
compiling    from a function and its arguments to a compiled program
hlo, flow    that program's text, parsed, and the flow of values through it
calls        the kernels and callbacks in it
collectives  its traffic between devices
findings     what deserves attention
report, page the result, as tables and as a web page
"""
