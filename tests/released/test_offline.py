"""The release's command line, chart, Python API and profiles. `record.py` says how the fixtures were made."""

import json
import shutil

import pytest

from tests.released import observe
from tests.released.facts import FIXTURES, assert_kept, shape
from tests.released.private import app


def test_commands_keep_their_flags_variables_types_and_defaults():
    assert_kept("commands", observe.commands(app))


def test_helm_values_keep_their_names_and_defaults():
    assert_kept("helm-defaults", observe.helm_defaults())


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")
def test_released_helm_values_render_the_same_names_selectors_and_ports(tmp_path):
    installs = json.loads((FIXTURES / "helm-installs.json").read_text())
    assert_kept("helm-objects", observe.helm_objects(installs, tmp_path))


def test_llm_and_sampling_params_keep_their_arguments_and_results(fixed_checkpoints):
    assert_kept("python", observe.python_api(fixed_checkpoints("llama")))


def test_a_released_profile_can_be_planned_with():
    plan = observe.plan(FIXTURES / "profile.json")
    assert plan["policies"]["auto"]["goodput_rps"] > 0
    assert_kept("plan", shape("plan", plan))


def test_a_profile_written_today_has_the_released_fields(fixed_checkpoints, tmp_path):
    assert_kept("profile", observe.written_profile(fixed_checkpoints("llama"), tmp_path / "profile.json"))
