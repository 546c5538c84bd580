import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    """The folder with `cotaeval/` in it: public data that the project may not ship."""
    folder = Path(os.environ.get("EVALRAY_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "cotaeval").is_dir():
        pytest.skip("set EVALRAY_TEST_DATA to a folder that holds cotaeval/")
    return folder
