"""Switch off each method and each stage of the ensemble in turn, and list the tests that notice.

    OMP_NUM_THREADS=1 python benchmarks/switch_off.py [--only square audit] [--tests NODE ...]

It fails if a test fails with nothing switched off, or if no test notices some part. Only a failed
assertion counts as noticing: a crash says nothing about strength.
"""

import argparse
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from fw_plugins import bpda
from fw_plugins.evaluation.ensemble import audit, methods, policy, surrogates

TESTS = Path(__file__).parents[1] / "tests"
# Each of these fails by its result. Many other tests would fail by a stage's name or a finding.
CHECKS = [
    "evaluation/test_policy_strength.py",
    "evaluation/test_audit.py::test_a_model_that_gives_only_labels_is_attacked_and_gets_a_finding",
    "tables/test_constraints.py::test_a_rule_between_continuous_columns_is_solved_exactly",
    "evaluation/test_ensemble.py::test_a_member_can_break_what_no_search_finds",
    "evaluation/test_surrogates.py::test_a_scripted_model_falls_to_the_searches_without_gradients",
    "evaluation/test_threats.py::test_top_k",
    "bpda/test_discrete_defences.py::test_a_binarised_linear_model_is_a_knapsack_problem",
    "bpda/test_discrete_defences.py::"
    "test_a_users_surrogate_guides_the_search_on_a_model_that_gives_only_labels",
]
NOTHING = "nothing"


def no_stage(*arguments):
    yield from ()


def without_stage(name):
    def switch(patch):
        # The audit runs the guides and the methods again, and would make up for them.
        for module in (policy, audit):
            if module is policy or hasattr(module, name):
                patch.setattr(module, name, no_stage)

    return switch


def without_outside_attacks(patch):
    """The solver and the table search go through the same function, and stay."""
    run = policy.attack_in_batches

    def inside_only(evidence, key, *rest):
        return (no_stage if key.startswith("outside") else run)(evidence, key, *rest)

    patch.setattr(policy, "attack_in_batches", inside_only)


def without_method(builder):
    return lambda patch: patch.setattr(methods, builder, lambda *_, **__: None)


def without_entry(name):
    def switch(patch):
        entries = surrogates._entries
        patch.setattr(
            surrogates, "_entries", lambda *given: [e for e in entries(*given) if e.name != name]
        )

    return switch


def without_guide(name):
    def switch(patch):
        follow = bpda.follow_guide
        patch.setattr(
            bpda, "follow_guide", lambda *given: (no_stage if given[-1] == name else follow)(*given)
        )

    return switch


def without_plateaus(patch):
    patch.setattr(policy, "on_plateau", lambda evidence, plan: evidence.plateau)


def switches():
    """The parts are read from the source, so that a new one shows up as unnoticed."""
    stages = re.findall(r"yield from (\w+)\(evidence, plan\)", inspect.getsource(policy.ensemble))
    lists = map(inspect.getsource, (methods.applicable_methods, methods.finishing_methods))
    builders = re.findall(r"^ +(_\w+)\(", "".join(lists), re.M)
    builders.remove("_exact_finish")  # which only an accelerator needs
    entries = surrogates.PLAIN, *surrogates.ENTRIES, surrogates.WIDE
    assert stages
    assert builders
    return {
        NOTHING: lambda patch: None,
        **{name: without_stage(name) for name in stages},
        "outside attacks": without_outside_attacks,
        "plateaus": without_plateaus,
        **{
            f"{name} guide": without_guide(name)
            for name in (surrogates.RELAXED, surrogates.SURROGATE)
        },
        **{entry.name: without_entry(entry.name) for entry in entries},
        **{name.lstrip("_"): without_method(name) for name in builders},
    }


class Trials:
    """A pytest plugin that runs every test under every switch."""

    def __init__(self, switches):
        self.switches, self.noticed, self.crashed = switches, defaultdict(list), defaultdict(list)

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("switched_off", self.switches, indirect=True)

    @pytest.fixture(autouse=True)
    def switched_off(self, request, monkeypatch):
        self.switches[request.param](monkeypatch)

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is None:
            return
        part = item.callspec.params["switched_off"]
        is_noticed = call.excinfo.errisinstance(AssertionError) and (
            call.excinfo.traceback[-1].path.is_relative_to(TESTS)
        )
        name = item.name.replace(f"[{part}]", "").replace(f"[{part}-", "[")
        (self.noticed if is_noticed else self.crashed)[part].append(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=switches(), help="the parts to switch off")
    parser.add_argument("--tests", nargs="+", default=CHECKS, help="pytest's nodes, below tests/")
    asked = parser.parse_args()
    chosen = {n: s for n, s in switches().items() if n in (NOTHING, *(asked.only or [n]))}
    trials = Trials(chosen)
    nodes = [str(TESTS / node) for node in asked.tests]
    code = pytest.main([*nodes, "-q", "--tb=no", "--no-summary", "-pno:cacheprovider"], [trials])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(code)

    print("\n| Switched off | Tests that fail |\n| --- | --- |")
    for part in chosen:
        names = [*trials.noticed[part], *(f"{name} (crashed)" for name in trials.crashed[part])]
        print(f"| {part} | {', '.join(names) or 'none'} |")
    unnoticed = [part for part in chosen if part != NOTHING and not trials.noticed[part]]
    if trials.noticed[NOTHING] or trials.crashed[NOTHING]:
        sys.exit("Tests fail with nothing switched off, so the table means nothing.")
    if unnoticed:
        sys.exit(f"No test notices: {', '.join(unnoticed)}.")


if __name__ == "__main__":
    main()
