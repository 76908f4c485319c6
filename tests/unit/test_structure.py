"""Rules about the source that neither ruff nor import-linter can hold."""

import ast
import re
import subprocess
import sys
import typing

from harness import ROOT, write
from healrun.probe.protocol import facts as probe_facts
from healrun_policies.model.facts import Facts, ScriptFacts

SOURCES = {path: ast.parse(path.read_text()) for top in ("launcher", "policies") for path in (ROOT / top).rglob("*.py")}
MISSPELT = """
    from healrun.cluster.cluster import Cluster
    from healrun.node import requests
    from healrun.probe.protocol import messages
    from healrun.probe.runtime import channel
    from healrun.probe.runtime.plan import PLAN
    from healrun_policies import Diagnosis, Plan, Script
    from healrun_policies.model.facts import Facts, Overrides

    def uses(message: messages.Message, cluster: Cluster, diagnosis: Diagnosis, script: Script, plan: Plan) -> None:
        channel.send(messages.Moved(source="a", target="b"))
        channel.send(messages.Moved(source="a", tagret="b"))  # wrong
        if isinstance(message, messages.Saved):
            print(message.backup)
            print(message.bakcup)  # wrong
        report = cluster.call(requests.STOP_RANKS, requests.AttemptStatus(signal=15))["node"]
        cluster.call(requests.STOP_RANKS, requests.AttemptStatus(singal=15))  # wrong
        cluster.call(requests.PREPARE, requests.AttemptStatus())  # wrong
        print(report.fit_ranks)
        print(report.fit_rank)  # wrong
        diagnosis.with_facts(Facts(proof=diagnosis.known.proof or ""))
        diagnosis.with_facts(Facts(prof=""))  # wrong
        print(diagnosis.known.prof)  # wrong
        channel.fact("sharded", script.known.sharded)
        channel.fact("shraded", True)  # wrong
        print(script.known.shraded)  # wrong
        print(Overrides(workers=plan.switches.workers), PLAN.late["workers"])
        print(Overrides(wrokers=1))  # wrong
        print(plan.switches.wrokers)  # wrong
        print(PLAN.late["wrokers"])  # wrong
"""


def nodes(kind):
    return [(path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def test_every_class_says_what_it_is_for():
    assert [node.name for _, node in nodes(ast.ClassDef) if not (ast.get_docstring(node) or "").endswith(".")] == []


def test_the_probe_keeps_no_state_in_rebound_globals():
    assert [path.name for path, _ in nodes(ast.Global)] == []


def test_only_the_catalog_changes_the_state_of_a_checkpoint():
    assigned = [(path, node) for path, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    of_others = [(path, node) for path, node in assigned if ast.unparse(node.value) != "self"]
    assert {path.name for path, node in of_others if node.attr in ("state", "flaw", "sealed")} == {"catalog.py"}


def test_each_method_of_the_catalog_that_changes_something_has_the_checkpoints_ranked_again():
    (catalog,) = (node for _, node in nodes(ast.ClassDef) if node.name == "Catalog")
    public = [node for node in catalog.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"]
    unmarked = {node.name for node in public if "_changes" not in map(ast.unparse, node.decorator_list)}
    questions = "state flaw_of candidates good best best_candidate best_step progress files file_at checkpoint_with"
    assert unmarked == {*questions.split(), "forget_old"}  # which leaves the change to `forget`


def test_the_policies_know_every_fact_that_a_probe_may_report():
    assert set(typing.get_args(probe_facts.ScriptFact)) <= set(ScriptFacts.__annotations__)
    assert set(probe_facts.ErrorFacts.__annotations__) <= set(Facts.__annotations__)


def test_mypy_catches_a_misspelt_field_at_every_boundary(tmp_path):
    path = write(tmp_path / "uses.py", MISSPELT)
    said = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"uses.py:(\d+): error", said))) == wrong, said
