"""Python on the host, from inside a compiled step."""

from shunter.runtime.host.calls import call, fill
from shunter.runtime.host.taps import flush, tap, tap_grad

__all__ = ["call", "fill", "flush", "tap", "tap_grad"]
