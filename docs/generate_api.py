"""Regenerate api.md from the public signatures and their numpydoc docstrings."""

import inspect
import re
from pathlib import Path

import griffe

import regtrack as rt
from regtrack.models.base.estimator import Model

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Every public name of `import regtrack as rt`, generated from the docstrings. Start with the
[tutorial](tutorial.md) if you are new to regtrack."""
# An estimator's other members are the interface between a model and a study.
ESTIMATOR_METHODS = {
    "fit",
    "predict",
    "contributions",
    "summary",
    "tables",
    "augment",
    "confint",
    "coefficients_at",
    "to_statsmodels",
}


def format_signature(name, function):
    """Return the call with its defaults. Annotations and `**unknown_options` are omitted."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "unknown_options")
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def format_section(section):
    if section.kind is griffe.DocstringSectionKind.text:
        return section.value
    if section.kind is griffe.DocstringSectionKind.admonition:
        return f"**{section.title}**\n\n{section.value.description}"
    # A numpydoc entry such as `data, test` is parsed as one item for each name.
    names_by_description = {}
    for item in section.value:
        name = getattr(item, "name", "") or str(item.annotation)
        description = re.sub(r"\s+", " ", item.description)
        names_by_description.setdefault(description, []).append(f"`{name}`")
    lines = [f"- {', '.join(names)}: {text}" for text, names in names_by_description.items()]
    return "\n".join([f"**{section.kind.value.capitalize()}**", "", *lines])


def format_docstring(documented):
    sections = griffe.Docstring(documented.__doc__ or "").parse("numpy", warnings=False)
    return [format_section(section) for section in sections]


def find_members(cls):
    """Yield (owner, name, member) for the public methods and properties that regtrack defines."""
    for name, member in inspect.getmembers_static(cls):
        if issubclass(cls, Model) and name not in ESTIMATOR_METHODS:
            continue
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_public = not name.startswith("_") and owner.__module__.startswith("regtrack.")
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            yield owner, name, member


def render_page():
    blocks = [INTRODUCTION]
    heading_by_member = {}
    for name in sorted(rt.__all__, key=lambda name: (inspect.isclass(getattr(rt, name)), name)):
        public_object = getattr(rt, name)
        blocks.append(f"## {name}")
        is_exception = inspect.isclass(public_object) and issubclass(public_object, Exception)
        if not is_exception and public_object not in (rt.Run, rt.Health):  # users never call these
            blocks.append(format_signature(f"rt.{name}", public_object))
        blocks += format_docstring(public_object)
        if not inspect.isclass(public_object):
            continue
        inherited = []
        for owner, member_name, member in find_members(public_object):
            heading = heading_by_member.setdefault((owner, member_name), f"{name}.{member_name}")
            if heading != f"{name}.{member_name}":
                inherited.append(f"[`{member_name}`](#{heading.replace('.', '').lower()})")
                continue
            blocks.append(f"### {heading}")
            if inspect.isfunction(member):
                blocks.append(format_signature(member_name, member))
            blocks += format_docstring(member)
        if inherited:
            blocks.append(f"Inherited: {', '.join(inherited)}.")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
