"""What `profile` takes, and what it prints."""

import dataclasses
import threading

import pytest

torch = pytest.importorskip("torch")
nn, profile = torch.nn, pytest.importorskip("sparsenn.torch").profile
freeze = pytest.importorskip("sparsenn.torch").freeze
report = pytest.importorskip("sparsenn.torch._profile.report")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("sparsenn.torch._profile._BUDGET_SECONDS", 0)


def row(layer, path, theirs, ours, weight=None, remedy=""):
    times = {"torch": theirs, "sparsenn": ours}
    return report.Row(layer, layer[-3:], (), report.Densities(None, weight, None), path, times, "", remedy)


def test_the_verdict_and_the_table():
    steady, noisy = [1.0] * 5, [0.2, 0.3, 0.5, 1.5, 2.0]
    rows = [row(f"blocks.{at}.fc1", "sparse", [4.0] * 5, steady, 0.05) for at in range(3)]
    rows += [row("out", "torch", [9.0] * 5, [6.5] * 5, 1.0, "pruning"), row("act", "dense", steady, noisy)]
    lines = repr(report.Profile({"torch": [20.0] * 5, "sparsenn": [10.0] * 5}, rows, "Forward")).splitlines()
    verdict, where, advice, _, _, repeated, left, within_noise, _ = lines
    assert verdict.startswith("Verdict: a gain, 2.00x")
    assert where == "Where the time goes: out 65%, fc1 30%, act 5%."
    assert advice == "What would help: pruning (65% of the time)."
    assert repeated.split()[:5] == ["blocks.*.fc1", "(3)", "fc1", "5%", "sparse"]
    assert [line.split()[-1] for line in (repeated, left, within_noise)] == ["4.00x", "none", "none"]


class Carrying(nn.Linear):
    """Keeps its graph from one call to the next."""

    state, calls = 0, 0

    def forward(self, x, *unused):
        self.state, self.calls = super().forward(x + self.state).tanh(), self.calls + 1
        return dataclasses.make_dataclass("Output", ["y"])(self.state)


class Forces(nn.Linear):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x)


class Underived(nn.Linear):
    def forward(self, x):
        return torch.special.zeta(super().forward(x), 2)


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


MODELS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "stateful": lambda: Carrying(4, 4),
    "differentiating": lambda: Forces(4, 4).eval(),
    "without a derivative": lambda: Underived(4, 4),
    "empty": nn.Sequential,
    "recurrent": lambda: nn.LSTM(4, 4),
    "shared": lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2),
    "scripted": scripted,
    "with a scripted child": lambda: nn.Sequential(scripted()),
    "with a compiled child": lambda: nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager", fullgraph=True)),
    "made for inference": lambda: torch.inference_mode()(lambda: nn.Linear(4, 4).eval())(),
    "meta": lambda: nn.Linear(4, 4, device="meta"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MODELS)
def test_it_takes_any_module_that_runs(name):
    model, x = MODELS[name](), torch.ones(3, 4, device="meta" if name == "meta" else "cpu")
    before = repr(model), [set(vars(module)) for module in model.modules()]
    result = profile(model, x, *[threading.Lock()] * (name == "stateful"))
    assert (repr(model), [set(vars(module)) for module in model.modules()]) == before
    assert repr(result).startswith("Verdict: ")
    assert "a gain" not in repr(result)


def test_it_sees_the_calls_of_a_run_without_it():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    (line,) = repr(profile(model, torch.ones(2, 4, 8))).splitlines()[5:-1]
    assert line.endswith("PyTorch may fuse it, which is faster at this length")


def test_the_advice_is_about_where_the_time_goes():
    cause = report.no_remedy("Experts", "it makes no call that accelerate takes")
    rows = [row("experts", "torch", [8.0] * 5, [8.0] * 5, remedy=cause)]
    rows += [row("out", "torch", [2.0] * 5, [2.0] * 5, remedy="a larger batch")]
    advice = repr(report.Profile({"torch": [10.0] * 5, "sparsenn": [10.0] * 5}, rows, "Forward")).splitlines()[2]
    assert advice == f"What would help: {cause} (80% of the time)."


class Inverting(nn.Linear):
    def forward(self, x):
        return torch.linalg.inv(super().forward(x))


@pytest.mark.parametrize("prepare", [lambda model: model, freeze], ids=["accelerated", "frozen"])
def test_a_part_that_stays_pytorchs_gives_its_reason_as_the_advice(prepare):
    result = profile(prepare(nn.Sequential(Inverting(16, 16), nn.Softmin(-1)).eval()), torch.randn(16, 16))
    left = [each for each in result._rows if each.path == "torch"]
    assert left
    assert all(each.remedy for each in left)
    assert any(each.remedy.endswith(f"since {each.reason.partition('; ')[0]}") for each in left)


@pytest.mark.slow
def test_a_frozen_model_under_peft_has_its_layers_names_and_their_stock_times():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), peft.LoraConfig(target_modules=["0"])).eval()
    rows = [each for each in profile(freeze(model), torch.randn(8, 16))._rows if each.layer != "(model)"]
    assert rows
    assert {each.layer for each in rows} <= dict(model.named_modules()).keys()
    assert all(min(each.times["torch"]) > 0 for each in rows)
