import os

import pytest


def require(present, what):
    """Skips on a developer's machine. CI installs everything, so there a skip would hide a fault."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return present
