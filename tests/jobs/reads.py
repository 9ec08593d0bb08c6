"""Prints the files below some paths, once the file in $GATE exists. Then it does what $THEN says."""

import json
import os
import sys
import time

while not os.path.exists(os.environ.get("GATE", ".")):
    time.sleep(0.05)
seen = {}
for top in sys.argv[1:]:
    names = [f"{folder}/{name}" for folder, _, names in os.walk(top, followlinks=True) for name in names]
    for name in [top] if os.path.isfile(top) else names:
        with open(name) as file:
            seen[name] = file.read(40)
print("SEES", json.dumps(seen), flush=True)
exec(os.environ.get("THEN", ""))
