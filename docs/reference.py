"""Writes docs/recipe.md's tables from the schema: `python docs/reference.py`."""

import json
import re
from pathlib import Path

from flowbal.recipe.base import MethodOptions
from flowbal.recipe.messages import method_name, subsections
from flowbal.recipe.schema import Recipe

ROOT = Path(__file__).parents[1]
MARK = "<!-- Generated from the schema by docs/reference.py -->"


def tables(section, prefix, seen):
    rows, below = [], []
    for name, field in section.model_fields.items():
        children = list(subsections(field.annotation))
        for child in children:
            title = f"method (`{method_name(child)}`)" if issubclass(child, MethodOptions) else prefix + name
            if child not in seen:
                seen.add(child)
                below += [f"\n### {title}\n", *tables(child, "method." if name == "method" else f"{title}.", seen)]
        if field.description:
            default = field.get_default(call_default_factory=True)
            shown = "required" if field.is_required() else f"`{json.dumps(default, default=lambda _: {})}`"
            choices = re.findall(r"Literal\[(.*?)\]", str(field.annotation)) if name != "targets" else []
            values = f" One of {choices[0]}.".replace("'", "`") if choices else ""
            rows.append(f"| `{prefix}{name}` | {shown} | {' '.join(field.description.split())}{values} |")
    return ["| Key | Default | Meaning |", "|---|---|---|"] * bool(rows) + rows + below


def page():
    introduction = (ROOT / "docs" / "recipe.md").read_text().partition(MARK)[0]
    return introduction + "\n".join([MARK, "", *tables(Recipe, "", set())]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "recipe.md").write_text(page())
