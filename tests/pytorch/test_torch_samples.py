"""The adapter on the samples with which PyTorch tests its own functions."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's test utilities import
F, ours = torch.nn.functional, pytest.importorskip("sparsenn.torch")
NAMES = [name for name in ours.__all__ if hasattr(F, name)]


@pytest.fixture(scope="module")
def records():
    """Importing them changes global settings, which are put back for the other tests."""
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def samples_of(records, name):
    matching = [record for record in records if record.name in (name, f"nn.functional.{name}")]
    samples = [sample for record in matching for sample in record.sample_inputs("cpu", torch.float64, True)]
    assert samples
    return samples[:: len(samples) // 150 + 1]


def first(results):
    return results[0] if isinstance(results, tuple) else results


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(records, name, path):
    for sample in samples_of(records, name):
        args = (sample.input, *sample.args)
        options = sample.kwargs | {key: 0.0 for key in ("p", "dropout_p") if sample.kwargs.get(key, 1) != 1}
        if name == "dropout" and "p" not in options:
            options["p"] = 1.0  # the masks differ from PyTorch's, except at 0 and 1
        try:
            expected = getattr(F, name)(*args, **options)
        except RuntimeError:  # a few are meant for other devices
            continue
        y = getattr(ours, name)(*args, **options, path=path)
        torch.testing.assert_close(y, expected, msg=lambda text, sample=sample: f"{text}\n{sample}")

        leaves = [x for x in (*args, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
        dy = torch.randn_like(first(expected))
        found, wanted = (torch.autograd.grad(first(out), leaves, dy) for out in (y, expected))
        torch.testing.assert_close(found, wanted, msg=lambda text, sample=sample: f"{text}\n{sample}")
