import pytest
from support.scale_sets import closed_github


@pytest.fixture
def github(box):
    """The stand-in for GitHub, in a network with no way out."""
    with closed_github(box) as github:
        yield github
