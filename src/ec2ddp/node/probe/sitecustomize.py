"""Python imports this at start-up. It starts the probe, and then gives way to the site's own."""

import os
import sys


def _start(folder: str) -> None:
    try:
        __import__("ec2ddp_probe.start", fromlist=["start"]).start(folder)
    except Exception as error:
        try:
            os.mkdir(f"{folder}/told")  # So that one process says it.
        except OSError:
            return
        print(f"ec2ddp: warning: the job runs without the probe, which failed: {error!r}", file=sys.stderr)


if __name__ == "sitecustomize":
    _folder, _self = os.path.dirname(__file__), sys.modules.pop(__name__)
    _start(_folder)
    sys.path[:] = [path for path in sys.path if path != _folder]
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules[__name__] = _self
