"""Runs the built programs, which ./dev puts on the PATH."""

import os
import re

import pytest

LAUNCHER_VARIABLES = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_|SLURM_|OMPI_|PMIX?_|MPI_LOCAL|TORCHELASTIC_"
    r"|TORCHRIG_(DEBUG|TRANSPORT|TIMEOUT|TEST_DEVICE)"
)


@pytest.fixture(autouse=True, scope="session")
def outside_any_job():
    for name in filter(LAUNCHER_VARIABLES.match, list(os.environ)):
        del os.environ[name]
