"""A shallow copy of an accelerated module runs as itself, and not as its original."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
accelerate = pytest.importorskip("sparsenn.torch").accelerate

COPIERS = {
    "copy": copy.copy,
    "DataParallel's replica": lambda module: module._replicate_for_data_parallel(),
    "a copy of a copy": lambda module: copy.copy(copy.copy(module)),
    "a copy of a deep copy": lambda module: copy.copy(copy.deepcopy(module)),
    "a copy of a pickle": lambda module: copy.copy(pickle.loads(pickle.dumps(module))),
    "a deep copy of a copy": lambda module: copy.deepcopy(copy.copy(module)),
}
every_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


class Scaling(nn.Module):
    factor = 2

    def forward(self, x):
        return x * self.factor


class SelfCopying(Scaling):
    def __copy__(self):
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


@every_copier
def test_a_copy_has_its_own_mode_and_is_still_accelerated(copier):
    original = accelerate(nn.Dropout(0.5))
    twin = copier(original).eval()
    ones = torch.ones(1000)
    assert torch.equal(twin(ones), ones)
    assert (original(ones) == 0).any()
    assert vars(twin)["forward"].module is twin


@every_copier
@pytest.mark.parametrize("kind", [Scaling, SelfCopying])
def test_a_copy_has_its_own_settings(copier, kind):
    original = accelerate(kind())
    twin = copier(original)
    twin.factor = 3
    assert twin(torch.ones(1)).item() == 3
    assert pickle.loads(pickle.dumps(twin))(torch.ones(1)).item() == 3
    assert original(torch.ones(1)).item() == 2


def test_undoing_a_copy_leaves_it_plain_and_the_original_accelerated():
    original = accelerate(nn.Dropout(0.5))
    twin = accelerate(copy.copy(original), enabled=False)
    assert vars(twin).keys() == vars(nn.Dropout(0.5)).keys()
    assert vars(original)["forward"].module is original
