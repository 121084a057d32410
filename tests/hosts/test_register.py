import sys
import textwrap

import pytest
import torchattacks
from art.attacks import evasion

import fw_integrations.art
import fw_integrations.torchattacks
import fw_plugins
import processes


def test_register_is_idempotent_and_leaves_module_names_alone():
    assert fw_plugins.register() == fw_plugins.register() == ["art", "torchattacks"]
    assert torchattacks.ASFW is fw_integrations.torchattacks.ASFW
    assert evasion.StochasticFrankWolfe is fw_integrations.art.StochasticFrankWolfe
    assert torchattacks.SFW.__module__.startswith("fw_integrations.")


def test_another_packages_name_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(torchattacks, "SFW", dict, raising=False)
    with pytest.warns(UserWarning, match="another package"):
        fw_plugins.register("torchattacks")
    assert torchattacks.SFW is dict


def test_an_unknown_host_lists_the_known_ones():
    with pytest.raises(ValueError, match="art, torchattacks"):
        fw_plugins.register("foolbox")


def test_importing_touches_no_host_and_a_missing_one_names_its_extra():
    script = """
        import sys, fw_plugins
        assert not {"art", "torchattacks"} & set(sys.modules)
        sys.modules["art"] = sys.modules["torchattacks"] = None
        assert fw_plugins.register() == []
        fw_plugins.register("art")
    """
    done = processes.run("-c", textwrap.dedent(script))
    assert "fw-plugins[art]" in done.stderr
    assert f'{sys.executable} -m pip install "adversarial-robustness-toolbox>=' in done.stderr
