"""Pins each private name that the project uses."""

import jax

from shunter.runtime import private_api


def test_backends_have_started():
    jax.devices()
    assert private_api.backends_have_started()


def test_on_tpu_machine():
    assert private_api.on_tpu_machine() is False


def test_coordinator_client():
    assert private_api.coordinator_client() is None


def test_bind_cpu_collectives(monkeypatch):
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    factories = {}
    monkeypatch.setattr(
        xla_bridge, "register_backend_factory", lambda name, f, **_: factories.update({name: f})
    )
    private_api.bind_cpu_collectives("127.0.0.1")
    # tests/launch/test_jobs.py checks, on real ranks, the addresses that gloo then listens on.
    assert list(factories) == ["cpu"]
    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__
