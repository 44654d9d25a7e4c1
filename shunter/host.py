"""Python on the host, from inside a compiled step."""

from shunter.runtime.host.calls import call as call
from shunter.runtime.host.calls import fill as fill
from shunter.runtime.host.taps import flush as flush
from shunter.runtime.host.taps import tap as tap
from shunter.runtime.host.taps import tap_grad as tap_grad
