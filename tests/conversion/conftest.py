import dataclasses
import types
from unittest import mock

import pytest

from jax_te.backend import devices
from jax_te.backend.layout import Layout
from jax_te.conversion import chains


@pytest.fixture
def fused(monkeypatch):
    """Chains are planned as on Hopper, and run by the references. Gives a function that describes those that ran."""
    monkeypatch.setattr(chains, "devices", types.SimpleNamespace(target_of=as_hopper, HOPPER=devices.HOPPER))
    monkeypatch.setattr(chains, "run", spy := mock.Mock(wraps=chains.run))
    return lambda: [described(call.args[1]) for call in spy.call_args_list]


def as_hopper(*arrays):
    target = dataclasses.replace(devices.target_of(*arrays), compute_capability=devices.HOPPER)
    return target if Layout.current() else dataclasses.replace(target, count=1)


def described(chain):
    def product(factors):
        return [str(len(factors)), any(each.bias is not None for each in factors) and "bias"]

    norm = chain.norm and ("layer" if chain.norm.step.subtract_mean else "rms")
    last = product([chain.last]) if chain.last else []
    adds = chain.adds_input or chain.residual is not None
    return " ".join(filter(None, [norm, *product(chain.first), chain.activation, *last, adds and "residual"]))
