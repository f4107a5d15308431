"""Which version of a built-in action a tag, a branch or a commit stands for."""

import pytest

from stoker.worker.actions.versions import NEWEST, find_version


@pytest.mark.parametrize(
    ("repository", "ref", "version", "note"),
    [
        ("actions/cache", "v4", (4, NEWEST, NEWEST), ""),
        ("astral-sh/setup-uv", "v6.0", (6, 0, NEWEST), ""),
        ("styfle/cancel-workflow-action", "0.12.1", (0, 12, 1), ""),
        ("actions/upload-artifact", "v3.2.1-node20", (3, 2, 1), ""),
        ("actions/checkout", "releases/v2", (2, NEWEST, NEWEST), ""),
        ("Actions/Download-Artifact", "634F93CB2916E3FDFF6788551B99B062D0335CE0", (5, 0, 0), "v5.0.0"),
        ("actions/checkout", "634f93cb2916e3fdff6788551b99b062d0335ce0", (NEWEST,) * 3, "behaves as the newest"),
        ("actions/checkout", "main", (NEWEST,) * 3, "behaves as the newest"),
    ],
)
def test_version_of_a_ref(repository, ref, version, note):
    found, said = find_version(repository, ref)
    assert found == version
    assert note in said and bool(note) == bool(said)
