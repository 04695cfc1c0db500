"""Threads and forks: no call's result may depend on what another thread does."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from frozen_support import Formula, captures, small_network, steps_of, text_model

torch = pytest.importorskip("torch")
nn = torch.nn
freeze = pytest.importorskip("sparsenn.torch").freeze


class PausedCapture:
    """Holds another thread in the middle of a frozen model's first capture, until the block ends."""

    def __enter__(self):
        has_started = threading.Event()
        self.may_go_on = may_go_on = threading.Event()

        @torch.compiler.assume_constant_result  # which Dynamo calls while it traces
        def pause():
            has_started.set()
            return may_go_on.wait(120)

        frozen = freeze(Formula(lambda m, x: m.layer(x) if pause() else x, layer=nn.Linear(4, 4)))
        self._thread = threading.Thread(target=frozen, args=(torch.ones(2, 4),))
        self._thread.start()
        assert has_started.wait(120)
        return self

    def __exit__(self, *error):
        self.may_go_on.set()
        self._thread.join()


def test_a_capture_doesnt_show_in_other_threads():
    stock = small_network().eval()
    frozen = freeze(stock)
    x = torch.randn(2, 3, 8, 8)
    steps = steps_of(frozen, x)
    with PausedCapture():
        assert not torch.compiler.is_compiling()
        assert steps_of(frozen, x) == steps != []
        torch.testing.assert_close(frozen(x), stock(x))


def test_another_threads_mode_or_compiler_doesnt_switch_a_model_off():
    frozen = freeze(nn.Linear(4, 4))
    x = torch.ones(2, 4)
    frozen(x)
    with ThreadPoolExecutor(1) as pool, torch._subclasses.FakeTensorMode(), torch.compiler._compile_session_context():
        assert pool.submit(steps_of, frozen, x).result() == ["linear"]


def test_threads_from_a_cold_start_capture_each_graph_once():
    stock = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    frozen = freeze(stock)
    inputs = [torch.randn(1 + number % 3, 2 + number % 7, 16) for number in range(120)]
    before = captures()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(frozen, inputs))
    torch.testing.assert_close(results, [stock(x) for x in inputs])
    assert captures() - before == 2


@pytest.mark.slow
@pytest.mark.parametrize("breaks_its_graph", [False, True])
def test_threads_get_their_own_hidden_states_from_a_cold_start(breaks_its_graph):
    stock = text_model("Bert")
    if breaks_its_graph:
        stock.embeddings.register_forward_hook(lambda layer, args, y: y if y.sum().isfinite() else -y)
    frozen = freeze(stock)
    requests = [torch.randint(3, 50, (2, 5 + number)) for number in range(3)]
    with torch.no_grad():
        expected = [stock(ids, output_hidden_states=True).hidden_states for ids in requests]
    is_done = threading.Event()

    def serve(model, number):
        calls = 0
        while calls < 5 or not is_done.wait(0.05):
            found = model(requests[number], output_hidden_states=True).hidden_states
            torch.testing.assert_close(found, expected[number], rtol=1e-4, atol=2e-5)
            calls += 1

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve, model, number) for number, model in enumerate([frozen, frozen, stock])]
        try:
            frozen(requests[0], output_hidden_states=True)
            frozen(requests[0][:1])
        finally:
            is_done.set()
        for server in servers:
            server.result()
    assert steps_of(frozen, requests[0], output_hidden_states=True)


def runs_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            torch.set_num_threads(1)  # PyTorch's own workers don't survive a fork
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_during_a_capture():
    stock = nn.Linear(4, 4)
    x = torch.ones(2, 4)
    freeze(stock)(x)  # which loads the kernels
    frozen = freeze(stock)
    with PausedCapture() as capture:
        threading.Timer(0.2, capture.may_go_on.set).start()
        assert runs_in_a_child(lambda: torch.allclose(frozen(x), stock(x), atol=1e-6) and steps_of(frozen, x))
