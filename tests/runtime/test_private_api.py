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


def test_cudnn_attention_with_dropout(monkeypatch):
    import inspect

    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # Only a GPU can run it, so here the call is only bound to the real signature.
    monkeypatch.setattr(cudnn, "dot_product_attention", inspect.signature(cudnn.dot_product_attention).bind)
    x = jax.ShapeDtypeStruct((1, 8, 1, 16), "bfloat16")
    assert private_api.cudnn_attention_with_dropout(x, x, x, None, 0.1).arguments["dropout_rate"] == 0.1


def test_pallas_can_be_told_that_a_cpu_is_a_tpu():
    from jax.experimental.pallas import tpu

    info = tpu.get_tpu_info_for_chip(tpu.ChipVersion.TPU_V6E, 1)
    # Pallas keeps its answer for each trace context, so this test takes one of its own.
    with jax.make_user_context()(1), private_api.cpu_described_as_tpu(lambda: info):
        assert tpu.get_tpu_info() is info
