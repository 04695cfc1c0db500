"""What is released stays: programs and command lines keep working, and a stored profile still opens."""

import json

import numpy as np
import pytest

import sparsenn
import surface
from sparsenn._planning.profile import this_machine
from support import DATA, python

RELEASED = json.loads((DATA / "interface-0.1.0.json").read_text())


@pytest.mark.parametrize("module", RELEASED["signatures"])
def test_released_parameters_stay_and_new_ones_are_optional_keywords(module):
    pytest.importorskip(module, exc_type=ImportError)
    now = surface.signatures(module)
    for name, released in RELEASED["signatures"][module].items():
        assert [parameter for parameter in now[name] if parameter in released] == released, name
        added = [parameter for parameter in now[name] if parameter not in released]
        assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added), name


def test_released_flags_stay():
    now = surface.command_line()
    for command, flags in RELEASED["command line"].items():
        for spelling, released in flags.items():
            flag = now[command][spelling]
            assert (flag["nargs"], flag["default"]) == (released["nargs"], released["default"]), spelling
            assert set(flag["choices"]) >= set(released["choices"]), spelling


def test_only_the_documented_names_are_public():
    names = {name for name in vars(sparsenn) if not name.startswith("_")}
    assert names - {"torch", "onnx", "autograd"} == set(sparsenn.__all__)


def test_a_profile_that_the_first_release_wrote_opens_whole(tmp_path):
    stored = json.loads((DATA / "calibrated-0.1.0.json").read_text())
    content = json.dumps(stored | {"machine": this_machine()})  # a profile is used only where it was made
    (tmp_path / "profile.json").write_text(content)
    code = """
        import json
        from sparsenn._planning.costs import costs_in_use
        with sparsenn.trace() as decisions:
            for x in (sp.eye_array(3000, format="csr"), np.ones((300, 3000))):
                sparsenn.linear(sparsenn.max_pool1d(sparsenn.relu(x), 2), np.ones((8, 1500)))
        print(json.dumps([costs_in_use().source, costs_in_use().rates, [each.path for each in decisions]]))
    """
    source, rates, paths = json.loads(python(code, env={"SPARSENN_CONFIG_DIR": str(tmp_path)}))  # with no warning
    assert source == f"the profile {tmp_path / 'profile.json'}"
    assert all(rates[model].items() >= kinds.items() for model, kinds in stored["rates"].items())
    assert np.isfinite(list(rates["shared"].values())).all()
    assert paths == ["sparse"] * 3 + ["dense"] * 3
    assert (tmp_path / "profile.json").read_text() == content
