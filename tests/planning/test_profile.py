"""Calibration, and the profile that it stores."""

import json
import os
import warnings

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._cli.main import main
from sparsenn._planning import costs
from sparsenn._planning.profile import this_machine, write_profile
from sparsenn._tools import calibrate as calibration
from sparsenn._tools.fitting import Timed, fit_rates
from support import DATA

VERSION_1 = json.loads((DATA / "profile-v1.json").read_text())


@pytest.fixture(autouse=True)
def profile(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSENN_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setattr(costs, "_in_use", {})
    return tmp_path / "config" / "profile.json"


def relu_path():
    with sparsenn.trace() as decisions:
        sparsenn.relu(sp.eye_array(2000, format="csr"))
    return decisions[0].path


def for_this_machine(**changes):
    return json.dumps(VERSION_1 | {"machine": this_machine()} | changes, indent=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_profile_opens_whole(profile, encoding, capsys):
    profile.parent.mkdir()
    profile.write_text(for_this_machine(), encoding, newline="\r\n")
    assert relu_path() == "dense"  # it prices sparse entries absurdly high
    rates = costs.costs_in_use().rates
    assert all(rates[model].items() >= kinds.items() for model, kinds in VERSION_1["rates"].items())
    assert rates.get("softmax/dense") == costs.shipped_rates().get("softmax/dense")
    main(["info"])
    assert str(profile) in capsys.readouterr().out


def test_version_1_rates_of_one_step_become_one_shared_rate(profile):
    profile.parent.mkdir()
    rates = {f"{op}/sparse": {"scanned": rate} for op, rate in [("relu", 1e-9), ("dropout", 2e-9), ("softmax", 9e-9)]}
    profile.write_text(for_this_machine(rates=rates))
    assert costs.price({("shared", "scanned"): 1}) == 2e-9


@pytest.mark.parametrize(
    "content",
    [
        lambda: "",
        lambda: for_this_machine()[:-20],
        lambda: "[]",
        lambda: "[" * 100_000,
        lambda: for_this_machine(version=3),
        lambda: for_this_machine(machine={"cpu": "another"}),
        lambda: for_this_machine(rates=None),
        *[
            lambda rate=rate: for_this_machine(rates={"relu/dense": {"cells": rate}})
            for rate in (-1, np.nan, np.inf, "1", None, 0)
        ],
    ],
)
def test_an_unusable_profile_gives_one_warning_and_the_defaults(profile, content):
    profile.parent.mkdir()
    profile.write_text(content())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert relu_path() == relu_path() == "sparse"
    assert [str(profile) in str(warning.message) for warning in caught] == [True]
    assert profile.read_text() == content()


def test_nothing_is_written_unasked(profile, capsys):
    relu_path()
    main(["info"])
    assert "shipped defaults" in capsys.readouterr().out
    assert not profile.parent.exists()


@pytest.mark.slow
def test_calibrating(profile, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "BUDGET_SECONDS", 1e-3)
    assert sparsenn.calibrate(save=False) is None
    assert not profile.parent.exists()
    assert costs.costs_in_use().rates != costs.shipped_rates()

    assert main(["calibrate"]) == 0
    assert str(profile) in capsys.readouterr().out
    fitted = costs.costs_in_use().rates
    monkeypatch.setattr(costs, "_in_use", {})
    assert costs.costs_in_use().rates == fitted
    assert os.listdir(profile.parent) == ["profile.json"]
    assert fitted["shared"].keys() <= costs.rough_rates()["shared"].keys()


@pytest.mark.parametrize("rates", [costs.rough_rates, costs.shipped_rates])
def test_every_rate_can_start_a_fit(rates):
    """The fit works on their logarithms."""
    assert rates()
    assert not [(model, kind) for model, kinds in rates().items() for kind, rate in kinds.items() if not rate > 0]


def test_a_failed_save_leaves_the_old_profile(profile, monkeypatch):
    write_profile(profile, VERSION_1["rates"], 2)
    before = profile.read_bytes()

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        write_profile(profile, {"other": {"calls": 1.0}}, 2)
    assert (profile.read_bytes(), os.listdir(profile.parent)) == (before, ["profile.json"])


def test_the_fit_recovers_known_rates_through_noise(rng):
    truth, pairs = {"a": {"calls": 2e-5, "cells": 1e-10}, "b": {"calls": 4e-5, "cells": 2e-9}}, []
    for cells, density, slowdown in zip(
        10 ** rng.uniform(3, 7, 300), 10 ** rng.uniform(-3, 0, 300), rng.lognormal(0, 0.2, 300), strict=True
    ):
        works = {"a": {"calls": 1, "cells": cells}, "b": {"calls": 1, "cells": cells * density}}
        owned = [{(model, kind): amount for kind, amount in work.items()} for model, work in works.items()]
        pairs.append([Timed(work, slowdown * sum(truth[m][k] * n for (m, k), n in work.items())) for work in owned])
    for model, kinds in fit_rates(pairs, {model: {"calls": 1e-5, "cells": 5e-10} for model in truth}).items():
        assert kinds == pytest.approx(truth[model], rel=0.05)
