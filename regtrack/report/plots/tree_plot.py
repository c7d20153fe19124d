"""A diagram of a regression tree, drawn from its table of nodes."""

import re

import pandas as pd

from ...formatting import format_significant, get_display_width
from ...plot_specs import TreeDiagram
from .canvas import GREY, Canvas, get_text_style, shorten_distinctly

# Leaves in a diagram. A judgement, for legibility: a larger tree is truncated.
_MAX_LEAVES = 24


def render_tree_diagram(plot: TreeDiagram, title: str) -> bytes:
    """Render the tree as PNG, from left to right so that each split rule has a separate line."""
    # Nodes are in breadth-first order, so the first ones are the top of the tree.
    nodes = plot.nodes.iloc[: 2 * _MAX_LEAVES - 1]
    if len(nodes) < len(plot.nodes):
        title += f" (the first {len(nodes)} of {len(plot.nodes):,} nodes)"
    children = {node_id: list(nodes.index[nodes["parent"] == node_id]) for node_id in nodes.index}
    y_positions, leaf_count = _compute_y_positions(children)
    rules = _shorten_rules(nodes["rule"])
    level_width = max(2.1, 0.2 + 0.07 * max(map(get_display_width, rules.values())))
    max_depth = nodes["depth"].max()
    width = max(6, 2.6 + level_width * max_depth)
    canvas = Canvas(title, width, 1.4 + 0.55 * leaf_count, left_margin=0.2)
    axes = canvas.reset_axes()
    axes.set_axis_off()
    axes.set(xlim=(-0.1, max_depth + 1.1), ylim=(leaf_count - 0.6, -0.7))
    for node in nodes.itertuples():
        x = node.depth
        y = y_positions[node.Index]
        if node.parent >= 0:
            axes.plot([x - 1, x - 1, x], [y_positions[node.parent], y, y], color=GREY, lw=1)
            axes.text(x - 0.96, y - 0.06, rules[node.Index], va="bottom", **get_text_style(8))
        if not children[node.Index]:
            label = f"{format_significant(node.value, 4)}  (n = {node.rows:,})"
            if not node.leaf:
                label += " …"
            box_style = {"boxstyle": "round", "fc": "#dbe9f6", "ec": "none"}
            axes.text(x + 0.03, y, label, va="center", bbox=box_style, **get_text_style(8))
    return canvas.to_png()


def _compute_y_positions(children: dict[int, list[int]]) -> tuple[dict[int, float], int]:
    """Return each node's vertical position, and the number of leaves.

    Leaves are at 0, 1, 2, ... in depth-first order, and a parent is at the mean of its children.
    """
    positions: dict[int, float] = {}
    leaf_count = 0

    def assign_position(node_id: int) -> float:
        nonlocal leaf_count
        if children[node_id]:
            child_positions = [assign_position(child_id) for child_id in children[node_id]]
            positions[node_id] = sum(child_positions) / len(child_positions)
        else:
            positions[node_id] = float(leaf_count)
            leaf_count += 1
        return positions[node_id]

    assign_position(0)
    return positions, leaf_count


def _shorten_rules(rules: pd.Series) -> dict[int, str]:
    """Shorten each rule's variable and value separately, so that its operator is always shown."""
    # The padding is for a rule without an operator, such as the root's.
    tokens = [[*re.split("( < | >= | = )", str(rule), maxsplit=1), "", ""][:3] for rule in rules]
    variables, operators, values = zip(*tokens, strict=True)
    short_tokens = zip(
        shorten_distinctly(variables, 24), operators, shorten_distinctly(values, 15), strict=True
    )
    return dict(zip(rules.index, map("".join, short_tokens), strict=True))
