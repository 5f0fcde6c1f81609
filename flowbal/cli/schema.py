import json
from argparse import ArgumentParser, Namespace
from typing import Any

from flowbal.recipe.schema import Recipe


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Save it as recipe.schema.json, and begin a recipe with: # yaml-language-server: $schema=PATH"


def run(args: Namespace) -> None:
    schema = _partial(Recipe.model_json_schema())
    schema["properties"]["extends"] = {"type": "string", "description": "A file, or the name of a shipped recipe."}
    schema["$defs"]["Source"]["type"] = ["object", "string"]
    print(json.dumps(schema, indent=1))


def _partial(schema: Any) -> Any:
    """Any key may come from the recipe that a file extends, the method's name too."""
    if not isinstance(schema, dict):
        return schema
    return {"anyOf" if key == "oneOf" else key: _partial(value) for key, value in schema.items() if key != "required"}
