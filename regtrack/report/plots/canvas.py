"""Figures with fixed margins and bundled fonts, which leave Matplotlib's `rcParams` unchanged.

Sizes and margins are in inches. Their values were chosen for legibility.
"""

import io
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from importlib.metadata import distribution
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from PIL import Image

from ...formatting import get_display_width

BLUE = "#2166ac"
ORANGE = "#d6604d"
GREY = "#8c8c8c"
TEXT_COLOR = "#222222"
_DPI = 100  # Matplotlib's default
_CJK_FONTS = ["Noto Sans CJK JP", "Hiragino Sans", "PingFang SC", "Microsoft YaHei", "Yu Gothic"]
# An axis within this magnitude has no thousands separators, so that years are shown without one.
_MIN_GROUPED_NUMBER = 10_000
# A tick below this fraction of the axis range is rounding error, and is shown as 0. A judgement.
_ZERO_TICK_TOLERANCE = 1e-9
# A display width that no real label reaches.
_MAX_LABEL_WIDTH = 10_000


@cache
def _load_font_families() -> list[str]:
    """Register the bundled Korean font, and return the font families in fallback order."""
    korean_font_path = distribution("koreanize-matplotlib").locate_file(
        "koreanize_matplotlib/fonts/NanumGothic.ttf"
    )
    fontManager.addfont(str(korean_font_path))
    installed_names = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", "NanumGothic", *(name for name in _CJK_FONTS if name in installed_names)]


def get_text_style(font_size: float = 9) -> dict[str, Any]:
    """Return the properties for user-supplied text: `$` is literal, and Korean has glyphs."""
    return {
        "fontsize": font_size,
        "fontfamily": _load_font_families(),
        "parse_math": False,
        "usetex": False,
        "color": TEXT_COLOR,
    }


def truncate_middle(text: object, max_width: int = 40) -> str:
    """Replace the middle of a long label with an ellipsis, as interactions differ at both ends."""
    label = "".join(character if character.isprintable() else " " for character in str(text))
    if get_display_width(label) <= max_width:
        return label
    end_length = max_width * len(label) // get_display_width(label) // 2
    return f"{label[:end_length]}…{label[1 - end_length :]}"


def shorten_distinctly(names: Iterable[object], max_width: int = 40) -> list[str]:
    """Apply `truncate_middle` to `names`, but retain the characters that distinguish them.

    A name that would still be ambiguous is returned in full.
    """
    full_names = [truncate_middle(name, _MAX_LABEL_WIDTH) for name in names]
    label_by_name = {name: truncate_middle(name, max_width) for name in full_names}
    for label, count in Counter(label_by_name.values()).items():
        if count == 1:
            continue
        colliding_names = [name for name in label_by_name if label_by_name[name] == label]
        for name in colliding_names:
            difference_index = max(
                _count_common_prefix(name, other) for other in colliding_names if other != name
            )
            label_by_name[name] = _truncate_around(name, difference_index, max_width)
    label_counts = Counter(label_by_name.values())
    return [
        label_by_name[name] if label_counts[label_by_name[name]] == 1 else name
        for name in full_names
    ]


def _truncate_around(name: str, index: int, max_width: int) -> str:
    """Shorten `name` to its first characters and an excerpt that includes position `index`."""
    prefix_length = max_width // 3
    start = max(index - max_width // 4, 0)
    stop = start + max_width - prefix_length
    excerpt = name[start:stop]
    if stop < len(name):
        excerpt += "…"
    if start > prefix_length:
        return f"{name[:prefix_length]}…{excerpt}"
    return name[:start] + excerpt


def _count_common_prefix(name: str, other: str) -> int:
    """Return the number of leading characters that `name` and `other` have in common."""
    for index, character in enumerate(name):
        if other[index : index + 1] != character:
            return index
    return len(name)


def _format_tick(axis: Axis, value: float, _position: object) -> str:
    """Format a tick label as the tables format numbers."""
    lower, upper = axis.get_view_interval()
    if abs(value) < _ZERO_TICK_TOLERANCE * abs(upper - lower):
        return "0"
    format_spec = ",.12g" if max(abs(lower), abs(upper)) >= _MIN_GROUPED_NUMBER else ".12g"
    return format(value, format_spec).replace("-", "\N{MINUS SIGN}")


def set_number_ticks(axis: Axis, max_intervals: int) -> None:
    """Put the ticks of `axis` at multiples of 1, 2 or 5 times a power of ten."""
    axis.set_major_locator(MaxNLocator(max_intervals, steps=[1, 2, 5, 10]))


def set_date_ticks(axis: Axis, max_ticks: int = 5) -> None:
    """Label `axis` with dates. Its values are days since 1970, as Matplotlib's dates are."""
    locator = AutoDateLocator(minticks=2, maxticks=max_ticks)
    axis.set_major_locator(locator)
    axis.set_major_formatter(ConciseDateFormatter(locator))


def _create_figure(row_count: int, column_count: int) -> Figure:
    figure = Figure(dpi=_DPI, facecolor="white")
    figure.set_layout_engine("none")
    figure.text(0, 0, "", va="top", **get_text_style(11))
    for axes in figure.subplots(row_count, column_count, squeeze=False).flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8, colors=TEXT_COLOR)
    return figure


# Figures are cached, because creating axes and their ticks is half the cost of a plot.
_get_figure = cache(_create_figure)


class Canvas:
    """A figure with a grid of axes. Margins are fixed, because automatic layout is slow.

    With `reuse_figure`, canvases with the same grid share one figure. Only one of them may then be
    drawn at a time, and the caller may change only the properties that `reset_axes` restores.
    """

    def __init__(
        self,
        title: str,
        width: float,
        height: float,
        *,
        row_count: int = 1,
        column_count: int = 1,
        left_margin: float = 0.9,
        right_margin: float = 0.3,
        reuse_figure: bool = True,
    ) -> None:
        if reuse_figure:
            self.figure = _get_figure(row_count, column_count)
        else:
            self.figure = _create_figure(row_count, column_count)
        self.figure.set_size_inches(width, height)
        self.figure.texts[0].set(text=title, position=(0.15 / width, 1 - 0.12 / height))
        self.figure.subplots_adjust(
            left=left_margin / width,
            bottom=0.6 / height,
            right=1 - right_margin / width,
            top=1 - 0.55 / height,
            wspace=0.26,
            hspace=0.3,
        )

    def reset_axes(self, x_label: str = "", y_label: str = "", index: int = 0) -> Axes:
        """Clear and label the axes at `index` in the grid, and return them."""
        axes = self.figure.axes[index]
        for artist in (*axes.lines, *axes.collections, *axes.texts, axes.get_legend()):
            if artist is not None:
                artist.remove()
        axes.set(xlim=(0, 1), ylim=(0, 1), autoscale_on=True, prop_cycle=None)
        axes.relim()
        axes.set_axis_on()
        for axis in (axes.xaxis, axes.yaxis):
            set_number_ticks(axis, max_intervals=6)
            axis.set_major_formatter(FuncFormatter(partial(_format_tick, axis)))
        axes.set_xlabel(x_label, **get_text_style())
        axes.set_ylabel(y_label, **get_text_style())
        return axes

    def to_png(self) -> bytes:
        """Render the figure as a PNG image."""
        agg_canvas = FigureCanvasAgg(self.figure)
        agg_canvas.draw()
        image = Image.frombuffer("RGBA", agg_canvas.get_width_height(), agg_canvas.buffer_rgba())
        buffer = io.BytesIO()
        image.convert("RGB").save(buffer, "png", compress_level=3)
        return buffer.getvalue()


def create_category_axes(
    title: str, labels: list[str], x_label: str, width: float | None = None
) -> tuple[Canvas, Axes]:
    """Create a chart with one row for each label, from the top down.

    Its size grows with the number and length of `labels`. `width` replaces the default width.
    """
    labels = shorten_distinctly(labels)
    left_margin = 0.35 + 0.072 * max(map(get_display_width, labels), default=0)
    if width:
        width = max(width, left_margin + 1.5)
    else:
        width = max(left_margin + 6, 0.095 * get_display_width(title))
    canvas = Canvas(title, width, 1.5 + 0.19 * len(labels), left_margin=left_margin)
    axes = canvas.reset_axes(x_label)
    # Text is much faster to draw than a tick for each row.
    axes.yaxis.set_major_locator(NullLocator())
    transform = axes.get_yaxis_transform()
    label_style = get_text_style(8)
    for row, label in enumerate(labels):
        axes.text(-0.01, row, label, ha="right", va="center", transform=transform, **label_style)
    axes.hlines(range(len(labels)), 0, 1, "#eeeeee", lw=0.8, transform=transform, zorder=0)
    axes.set_ylim(len(labels) - 0.3, -0.7)
    return canvas, axes
