"""resnet.py with a `--small` model that is tiny, so that its snapshots can be kept in tests/stored."""

import runpy
from pathlib import Path

from trainkit import models

models.SHAPES["small"] = models.Shape((1,), width=2, stem_stride=2)
runpy.run_path(str(Path(models.__file__).parents[1] / "resnet.py"), run_name="__main__")
