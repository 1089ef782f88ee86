import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Each stored archive, unpacked under its name. Change only copies."""
    folder = tmp_path_factory.mktemp("released")
    for archive in ("format_1.tar.xz", "method_2.tar.xz", "method_3.tar.xz", "run_format_1.zip"):
        shutil.unpack_archive(HERE / archive, folder / archive.partition(".")[0])
    return folder
