import re
import tarfile
from pathlib import Path

import pytest
from installed import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build's CPack archive, unpacked at a path that has a space in it."""
    folder = tmp_path_factory.mktemp("archive")
    run("cpack", "-B", folder, cwd=BUILD)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "unpacked elsewhere", filter="tar")
    prefix = next((folder / "unpacked elsewhere").iterdir())
    # An archive has no LibTorch, and does not look for one in a checkout.
    found = re.search(r"^Torch_DIR:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    (prefix / "lib" / "torchrig").mkdir()
    (prefix / "lib" / "torchrig" / "torch").symlink_to(Path(found[1]).parents[2])
    return prefix
