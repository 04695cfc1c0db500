"""Each public method of a frozen weight, and of a frozen model, works or raises a clear error. None crashes."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from frozen_support import small_network, steps_of

torch = pytest.importorskip("torch")
nn = torch.nn
freeze = pytest.importorskip("sparsenn.torch").freeze
pytestmark = pytest.mark.filterwarnings("ignore")

OPERATORS = """
abs add and array array_wrap bool complex contains copy deepcopy dir dlpack dlpack_device eq float floordiv
format ge getitem gt iadd idiv ifloordiv imod imul index int invert ipow isub iter itruediv le len lt matmul mod mul ne
neg pos pow radd reversed rmatmul rmul rsub rtruediv setitem sub truediv"""
TENSOR_NAMES = [name for name in dir(torch.Tensor) if not name.startswith("_")]
TENSOR_NAMES += [f"__{name}__" for name in OPERATORS.split() if hasattr(torch.Tensor, f"__{name}__")]
# Their results tell of memory and identity, not of values.
INCOMPARABLE = {"new", "new_empty", "new_empty_strided", "__dir__", "__format__", "register_hook", "is_set_to"}


def argument_lists():
    matrix = torch.eye(4) + 0.25
    index = torch.tensor([1, 0, 3, 2])
    yield from [(), (0,), (1,), (0, 1), (2.0,), ((16,),), ((4, 4),), (torch.float64,), (matrix,), (matrix, matrix)]
    yield from [(matrix, 0.5), (matrix > 1,), (matrix > 1, 2.0), (matrix > 1, matrix), (index,), (0, index)]
    yield from [(0, index, 2.0), (0, index, matrix), (0, index.expand(4, 4), matrix), (0, 1, 2), ((2, 2), (4, 1))]
    yield from [(lambda x: x,), (matrix, lambda x, y: y), (matrix, matrix, lambda x, y, z: y), ((index,), matrix)]
    yield from [(matrix[0], matrix[0]), (index, matrix[0]), ("",), (matrix.to_sparse(),), ({},)]


def use(tensor, name, arguments):
    torch.manual_seed(0)
    value = getattr(tensor, name)
    return value(*copy.deepcopy(arguments)) if callable(value) else value


def values_of(result):
    if isinstance(result, torch.Tensor):
        return result.detach().to_dense().clone()
    if isinstance(result, torch.TypedStorage | torch.UntypedStorage):
        return result.tolist()
    if isinstance(result, tuple | list) or hasattr(result, "__next__"):
        return [values_of(item) for item in result]
    if isinstance(result, np.ndarray):
        return result.tolist()
    return result if type(result) in (bool, int, float, complex) else None


def is_clear(error):
    return isinstance(error, ValueError | BufferError | RuntimeError) and "frozen model" in str(error)


@pytest.mark.parametrize("is_view", [False, True])
def test_every_method_of_a_weight(is_view):
    torch.manual_seed(0)
    stock = nn.Linear(4, 4).requires_grad_(False)
    stock.weight.copy_(stock.weight @ stock.weight.T + 0.5 * torch.eye(4))
    frozen = freeze(stock)
    x = torch.randn(2, 4)
    expected_output = frozen(x)
    faults = []
    for name in TENSOR_NAMES:
        for arguments in argument_lists():
            plain = stock.weight.clone()[:] if is_view else nn.Parameter(stock.weight.clone(), requires_grad=False)
            try:
                expected = values_of(use(plain, name, arguments))
            except Exception:
                continue
            try:
                found = values_of(use(frozen.weight[:] if is_view else frozen.weight, name, arguments))
                if name not in INCOMPARABLE:
                    torch.testing.assert_close(found, expected, equal_nan=True)
                assert torch.equal(plain, stock.weight), "the write was lost"
            except Exception as error:
                if not is_clear(error):
                    faults.append(f"{name}: {type(error).__name__}: {str(error)[:90]}")
                    break
            finally:
                frozen.weight.requires_grad_(False)
    assert not faults, "\n".join(faults)
    assert torch.equal(frozen.weight, stock.weight)
    assert torch.equal(frozen(x), expected_output)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.array,
        copy.copy,
        copy.deepcopy,
        saved_and_loaded,
        torch.tensor,
        torch.as_tensor,
        torch.asarray,
        torch.Tensor,
        nn.Parameter,
        torch.from_dlpack,
        lambda weight: torch.empty(0).set_(weight),
        lambda weight: weight.as_subclass(torch.Tensor),
        lambda weight: torch.nested.nested_tensor([weight]).unbind()[0],
        lambda weight: pickle.loads(ForkingPickler.dumps(weight)),
        lambda weight: torch.jit.trace(lambda x: x @ weight, torch.eye(4))(torch.eye(4)),
        lambda weight: torch.vmap(lambda row: row @ weight)(torch.eye(4)),
        lambda weight: torch.autograd.functional.jacobian(lambda row: weight @ row, torch.ones(4)),
    ],
)
def test_conversions_of_a_weight(convert):
    stock = nn.Linear(4, 4)
    frozen = freeze(stock)
    frozen(torch.ones(2, 4))
    try:
        found = convert(frozen.weight).tolist()
    except (ValueError, BufferError, RuntimeError) as error:
        found = error
    assert found == stock.weight.tolist() or is_clear(found)


def no_hook(*args, **kwargs):
    return None


MODULE_ARGUMENTS = {
    "add_module": ("extra", nn.Identity()),
    "register_module": ("extra", nn.Identity()),
    "set_submodule": ("2", nn.ReLU()),
    "apply": (no_hook,),
    "get_buffer": ("1.running_mean",),
    "get_parameter": ("0.weight",),
    "get_submodule": ("0",),
    "register_buffer": ("buffer", torch.ones(1)),
    "register_parameter": ("parameter", nn.Parameter(torch.ones(1))),
    "to": ("cpu",),
    "type": (torch.float32,),
    "forward": (torch.ones(2, 3, 8, 8),),
}
MODULE_KEYWORDS = {"compile": {"backend": "eager"}, "to_empty": {"device": "cpu"}}
MODULE_METHODS = [name for name, value in vars(nn.Module).items() if not name.startswith("_") and callable(value)]


def call_method(model, name):
    arguments = MODULE_ARGUMENTS.get(name, (no_hook,) if name.endswith("hook") else ())
    if name == "load_state_dict":
        arguments = (model.state_dict(),)
    result = getattr(model, name)(*arguments, **MODULE_KEYWORDS.get(name, {}))
    return list(result) if hasattr(result, "__next__") else result


def test_every_method_of_a_model():
    stock = small_network().eval()
    frozen = freeze(stock)
    x = torch.randn(2, 3, 8, 8)
    faults = []
    for name in sorted(set(MODULE_METHODS) - {"get_extra_state", "set_extra_state", "T_destination"}):
        try:
            result = call_method(frozen, name)
        except Exception as error:
            if not is_clear(error):
                faults.append(f"{name}: {type(error).__name__}: {str(error)[:90]}")
        else:
            if isinstance(result, torch.utils.hooks.RemovableHandle):
                result.remove()
                frozen._is_full_backward_hook = None  # or PyTorch refuses the other kind of backward hook
        torch.testing.assert_close(frozen(x), stock(x), msg=name)
    assert not faults, "\n".join(faults)
    assert steps_of(frozen, x)


def test_a_model_in_shared_memory_works():
    stock = small_network().eval()
    frozen = freeze(stock)
    x = torch.randn(2, 3, 8, 8)
    frozen(x)
    assert frozen.share_memory() is frozen
    assert frozen[5].bias.is_shared()
    torch.testing.assert_close(frozen(x), stock(x))
    assert steps_of(frozen, x)
