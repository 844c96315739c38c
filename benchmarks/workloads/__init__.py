"""The work that is timed, both by pytest and beside the peer."""

import os
from pathlib import Path

DATA = Path(os.environ.get("MANSARD_DATA", Path(__file__).parents[3] / "shared" / "data")).resolve()
