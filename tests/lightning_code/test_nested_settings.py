"""A module's config often holds other targets, as lightning-hydra-template's does."""

from ipu_core.sweeps.report.comparison import _opened


def test_a_report_names_the_key_of_a_nested_target():
    given = {"optimizer": {"_target_": "torch.optim.Adam", "lr": 0.1}, "sizes": {"a": 1}}
    assert _opened(given) == {"optimizer._target_": "torch.optim.Adam", "optimizer.lr": 0.1, "sizes": {"a": 1}}
