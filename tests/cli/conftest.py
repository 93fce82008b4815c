import pytest


@pytest.fixture
def _no_plots(monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.cli.train.can_plot", lambda quiet: False)  # Each takes a second.
