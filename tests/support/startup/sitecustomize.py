"""Run this checkout's `hlow.pth`, whichever hlow is installed."""

import site
from pathlib import Path

site.addsitedir(str(Path(__file__).parents[3] / "src"))
