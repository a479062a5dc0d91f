import pytest

import cwtorch as cw
from tests.editors import pictures


@pytest.fixture(scope="session")
def pairs():
    """Sources at 128², and their coherent edits. The first 60 calibrate `latent`."""
    source = pictures.crops(72, 128)
    return source, pictures.compressed(source)


@pytest.fixture(scope="session")
def latent(pairs):
    """Tests must not change it."""
    auditor = cw.Auditor(cw.atlas.aligned(), cw.grid(4, 4), loss="adaptive")
    return auditor.calibrate(pairs[0][:60], pairs[1][:60], coverage=0.95)


@pytest.fixture
def fresh(pairs, latent):
    """Six other pairs, which `latent` accepts."""
    source, edited = pairs[0][60:], pairs[1][60:]
    accepted = latent(source, edited).accepted
    assert accepted.sum() >= 10
    return source[accepted][:6], edited[accepted][:6]
