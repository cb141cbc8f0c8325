"""Reading a tenants file as people save it."""

import json

import pytest

from disagg.config.errors import DisaggError
from disagg.router.keys import Keys, digest
from disagg.router.tenants import DEFAULT_TENANT, Tenant

YAML = "# Teams\ntenants:\n  - name: café\n    keys: [s3cret-one, s3cret-two]\n    weight: 3\n"
FIELDS = {"version": 1, "tenants": [{"name": "café", "keys": ["s3cret-one", "s3cret-two "], "weight": 3}]}


def keys_of(tmp_path, content, name="tenants.yaml", api_keys=()):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Keys(list(api_keys), str(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.yaml", YAML),
        ("t.yml", "---\n" + YAML.replace("\n", "\r\n")),
        ("t.yaml", json.dumps(FIELDS)),
        ("t.JSON", json.dumps(FIELDS, indent="\t", ensure_ascii=False)),
    ],
)
def test_every_way_of_saving_gives_the_same_tenants(tmp_path, name, text, encoding):
    keys = keys_of(tmp_path, text.encode(encoding), name)
    expected = Tenant(name="café", keys=["s3cret-one", "s3cret-two"], weight=3)
    assert [keys.tenant(digest(key)) for key in ("s3cret-one", "s3cret-two", "", "s3cret")] == [expected] * 2 + [
        None
    ] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("# nothing yet\n", "it is empty"),
        ("tenants:\n", "tenants: Input should be a valid list"),
        (YAML.replace("weight", "wieght"), r"tenants\[0\].wieght: Extra inputs"),
        (YAML.replace("3\n", "0\n"), r"tenants\[0\].weight: Input should be greater"),
        (YAML.replace("s3cret-two", "''"), r"keys\[1\]: String should have at least 1"),
        (YAML.replace("s3cret-two", "0123"), r"keys\[1\].*put it in quotes"),
        (YAML.replace("s3cret-two", "*s3cret"), "line 4 is not valid YAML"),
        (YAML.replace("s3cret-two", "!s3cret "), "line 4 is not valid YAML"),
        (YAML.replace("    weight", "\tweight"), "line 5 is not valid YAML"),
        (YAML + "    weight: 4\n", "line 6 is not valid YAML: a field is given twice"),
        (YAML + "  - {name: café, keys: []}\n", "two tenants are named café"),
        (YAML + "  - {name: other, keys: [s3cret-one]}\n", "café and other have the same key"),
        ("version: 2\n" + YAML, "version: Input should be 1"),
        (YAML.encode("latin-1"), "not YAML or JSON in UTF-8"),
    ],
)
def test_a_bad_file_names_its_fault_and_never_a_key(tmp_path, content, message):
    with pytest.raises(DisaggError, match=message) as caught:
        keys_of(tmp_path, content)
    assert "s3cret" not in str(caught.value)


def test_a_missing_file_is_an_error_and_one_that_lists_nobody_lets_nobody_in(tmp_path):
    with pytest.raises(DisaggError, match="cannot be read: No such file"):
        Keys([], str(tmp_path / "missing"))
    assert keys_of(tmp_path, "tenants: []").tenant(digest("")) is None


def test_no_cache_salt_reaches_another_tenants_cache_and_without_a_file_salts_are_unchanged(tmp_path):
    own, other = Tenant(name="a", keys=[]), Tenant(name="b", keys=[])
    shared, also_shared = (Tenant(name=name, keys=[], share_cache=True) for name in "cd")
    by_flag = keys_of(tmp_path, YAML, api_keys=["flag"]).tenant(digest("flag"))
    guesses = [None, "a", '["a", ""]', own.salt_for(None)]
    assert own.salt_for(None) not in {each.salt_for(guess) for each in (other, shared, by_flag) for guess in guesses}
    assert shared.salt_for("x") == also_shared.salt_for("x") != shared.salt_for("y")
    assert [DEFAULT_TENANT.salt_for(salt) for salt in (None, "x")] == [None, "x"]
