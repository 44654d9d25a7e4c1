"""Devices that are not present."""

from shunter.runtime.explain.targets import Target


def devices_for(target):
    """The devices of a target such as "h100x8". A program can be compiled for them, and not run."""
    return list(Target.parse(target).devices())
