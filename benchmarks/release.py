"""The package as it was at an earlier commit, for comparisons within one run."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def unpack(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "endpoint"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def released_engine(folder, **options):
    """For a process that has not imported `endpoint` yet."""
    sys.path.insert(0, folder)
    import endpoint
    from benchmarks.our_engine import Ours

    if not Path(endpoint.__file__).is_relative_to(folder):
        raise RuntimeError(f"the package came from {endpoint.__file__}, not from the earlier commit")
    return Ours(**options)
