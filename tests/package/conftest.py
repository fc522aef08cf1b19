import tarfile

import pytest
from installed import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build's CPack archive, unpacked at a path that has a space in it."""
    folder = tmp_path_factory.mktemp("archive")
    run("cpack", "-B", folder, cwd=BUILD)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "unpacked elsewhere", filter="tar")
    return next((folder / "unpacked elsewhere").iterdir())
