"""Input past any sensible limit is refused at once, with the limit."""

import pytest

import fw_plugins
from fw_plugins import Constraints, InputError
from fw_plugins.settings.reading import read_mapping

DOUBLING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)
)
HUGE = 10**400


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (DOUBLING, "100,000 values"),
        ("a: &a {b: *a}", "100,000 values"),
        ("a: " + "[" * 3000, "20 levels"),
    ],
    ids=["doubling", "circular", "deep"],
)
def test_a_config_past_a_limit(tmp_path, text, limit):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=limit):
        read_mapping(tmp_path / "config.yaml")


def test_a_config_may_use_aliases(tmp_path):
    (tmp_path / "config.yaml").write_text("a: &a [x, y]\nb: *a")
    assert read_mapping(tmp_path / "config.yaml")["b"] == ["x", "y"]


def test_a_rule_may_have_2000_terms_and_no_more():
    def rule(count):
        return " + ".join(f"x{column}" for column in range(count)) + " <= 5"

    assert Constraints(rules=[rule(2000)]).limits(2000).coefficients.sum() == 2000
    with pytest.raises(InputError, match="2,000 terms"):
        Constraints(rules=[rule(5000)])


@pytest.mark.parametrize(
    "build",
    [
        lambda: Constraints(rules=[f"x0 <= {HUGE}"]),
        lambda: Constraints(rules=["x0 <= " + "2 * " * 1500 + "1"]),
        lambda: Constraints(bounds={"x0": (0, HUGE)}),
        lambda: fw_plugins.SFW(eps=HUGE),
        lambda: fw_plugins.SFW(momentum=HUGE),
    ],
)
def test_an_absurd_number_is_refused(build):
    with pytest.raises(InputError):
        build()
