"""What the releases' docs promise. The JSON files beside this may only gain entries."""

import json
from pathlib import Path

HERE = Path(__file__).parent
STEPS = HERE / "steps.py"

# The keys within these are the user's, AWS's or the scheduler's.
FREE_FORM = {"Condition", "data", "details", "env", "parameters", "params", "topology"}
KINDS = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def promised(name):
    return json.loads((HERE / f"{name}.json").read_text())


def keys_of(value, path=""):
    """Each (path, key, kind) in a document. A key also counts with no kind, which stands for null."""
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path or ".", key, ""
            yield path or ".", key, KINDS.get(type(item), "")
            if key not in FREE_FORM:
                yield from keys_of(item, f"{path}.{key}")


def assert_keys(case, text):
    """The text is one JSON document with all that the release printed in this case. Returns it."""
    document = json.loads(text)
    wanted = {
        (path, *word.partition(":")[::2])
        for path, words in promised("json-keys")[case].items()
        for word in words.split()
    }
    assert not sorted(wanted - set(keys_of(document))), case
    return document


def assert_attributes(value, kind):
    assert not [name for name in promised("python")["attributes"][kind].split() if not hasattr(value, name)]
