import gc

import pytest
from hypothesis import HealthCheck, settings
from studies import HOSTILE, bundle_study, explore, finish, rule_inputs, tiny_study

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Or every full collection would walk all that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """Each resample of κ or AUC is a call to scikit-learn."""
    monkeypatch.setattr("mapdiff.judges.agreement.RESAMPLES", 20)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A whole run on tiny models. Its study lies beside it; change only copies (`studies.copy_of`)."""
    folder = tmp_path_factory.mktemp("tiny")
    return finish(tiny_study(folder), folder / "run")


@pytest.fixture(scope="session")
def bundle_run(tmp_path_factory):
    """A whole run on a simulated bundle with two planted relationships."""
    folder = tmp_path_factory.mktemp("bundle")
    return finish(bundle_study(folder)[0], folder / "run")


@pytest.fixture(scope="session")
def exploration(tmp_path_factory):
    """An exploration of a tiny pair with a hidden rule, beside its inputs; and what the command printed."""
    folder = tmp_path_factory.mktemp("explored")
    return folder / "found", explore(rule_inputs(folder, dose=8000, ending=HOSTILE))
