"""`compare` on the functions of `sparsenn.torch`."""

import numpy as np
import pytest

import sparsenn


def test_compare_takes_the_torch_adapters_functions():
    torch, functions = pytest.importorskip("torch"), pytest.importorskip("sparsenn.torch")
    x = torch.eye(300, requires_grad=True) - 0.5
    before, state = x.clone(), torch.get_rng_state()
    for comparison in (
        sparsenn.compare(functions.dropout, x, 0.5, inplace=True),
        sparsenn.compare(functions.relu, torch.eye(300).to_sparse()),
        sparsenn.compare(functions.linear, x.bfloat16(), x.bfloat16()),
    ):
        assert comparison.seconds.keys() == {"dense", "sparse", "auto"}
        assert all(0 < seconds < np.inf for seconds in comparison.seconds.values())
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(TypeError, match="one of sparsenn's ops"):
        sparsenn.compare(functions.tanh, x)
