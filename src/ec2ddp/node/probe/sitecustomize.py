"""Python imports this at start-up. It starts the probe, and then gives way to the site's own."""

import os
import sys

_folder, _self = os.path.dirname(__file__), sys.modules.pop(__name__)
try:
    __import__("ec2ddp_probe.start", fromlist=["start"]).start(_folder)
except Exception as error:
    if not os.path.exists(f"{_folder}/told"):
        print(f"ec2ddp: warning: the job runs without the probe, which failed: {error!r}", file=sys.stderr)
        os.makedirs(f"{_folder}/told", exist_ok=True)
finally:
    sys.path[:] = [path for path in sys.path if path != _folder]
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules[__name__] = _self
