"""The file that Inference Endpoints loads."""

import sys
from pathlib import Path

# One host imports this file by its path without making its folder importable. The path is not resolved,
# because in the Hub's cache this file is a link to a blob that has no package beside it.
_folder = str(Path(__file__).absolute().parent)
if _folder not in sys.path:
    sys.path.insert(0, _folder)

from endpoint.handler import EndpointHandler  # noqa: E402

__all__ = ["EndpointHandler"]
