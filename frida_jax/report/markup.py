"""Renders a table as Markdown, LaTeX or HTML. Its text is escaped, so it may be untrusted."""

import html
import re
from collections.abc import Callable, Iterable

from frida_jax.core.strings import escape_unprintable
from frida_jax.report.latex import escape_latex
from frida_jax.report.tables import Cell, Table, fit_to_width, split_rows

_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&~$])")
# What a page of the class `article` holds at \footnotesize. The width is in characters.
_PAGE_WIDTH = 104
_PAGE_ROW_COUNT = 40
# In a heat map with more columns than this, the headings are vertical, and each spread is below its mean.
_MAX_WIDE_COLUMN_COUNT = 10


def to_markdown(table: Table, notes: Iterable[str] = ()) -> str:
    """Return a table in GitHub's Markdown, with its groups concatenated.

    Args:
        table: A table without subheadings.
        notes: Paragraphs to follow the table.
    """
    rows = [
        [_escape_for_markdown(heading) for heading in table.headings],
        [":--" if column < table.label_column_count else "--:" for column in range(len(table.headings))],
    ]
    rows += [[_format_cell(cell, _escape_for_markdown, "**{}**") for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |\n" for row in rows] + [f"\n{_escape_for_markdown(note)}\n" for note in notes]
    return "".join(lines)


def to_latex(table: Table, notes: Iterable[str] = ()) -> str:
    """Return a `tabular` for the package booktabs, with a rule between groups.

    Args:
        table: The table.
        notes: Comments to precede it.
    """
    return _format_comments(notes, "booktabs") + _format_tabular(table, _format_latex_cell) + "\n"


def to_fitted_latex(table: Table, notes: Iterable[str] = ()) -> str:
    """Return one or more `tabular`s in small type, none of which is wider than the line or taller than a page.

    Args:
        table: A table that `fit_to_width` accepts.
        notes: Comments to precede it.
    """
    blocks = [block for columns in fit_to_width(table, _PAGE_WIDTH) for block in split_rows(columns, _PAGE_ROW_COUNT)]
    # The box is scaled down if it is too wide, and never up.
    boxes = [
        "\\noindent\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
        f"{_format_tabular(block, _format_compact_latex_cell)}}}\\par\n"
        for block in blocks
    ]
    body = "\\medskip\n".join(boxes)
    comments = _format_comments(notes, "booktabs,graphicx")
    return f"{comments}\\begingroup\\footnotesize\\setlength{{\\tabcolsep}}{{3pt}}%\n{body}\\endgroup\n"


def to_html(table: Table) -> str:
    """Return a `table` element. It has inline styles, since a notebook has no style sheet of ours.

    Args:
        table: The table.
    """
    is_heat_map = any(cell.color for row in table.rows for cell in row)
    is_narrow = is_heat_map and len(table.headings) - table.label_column_count > _MAX_WIDE_COLUMN_COUNT

    def format_row(row: list[Cell], tag: str) -> str:
        labels = [_format_html_cell(cell, tag, ["text-align:left"]) for cell in row[: table.label_column_count]]
        values = []
        for cell in row[table.label_column_count :]:
            styles = ["padding:.25em .12em", "text-align:center", "line-height:1.1"] if is_narrow else []
            values.append(_format_html_cell(cell, tag, styles, is_narrow))
        return f"<tr>{''.join(labels + values)}</tr>\n"

    header = "".join(format_row(row, "th") for row in table.header)
    bodies = "".join(f"<tbody>\n{''.join(format_row(row, 'td') for row in group)}</tbody>\n" for group in table.groups)
    return f"<table>\n<thead>{header}</thead>\n{bodies}</table>"


def escape_html(text: str) -> str:
    """Return text for an HTML element, with unprintable characters as backslash escapes.

    Args:
        text: Any text.
    """
    return html.escape(escape_unprintable(text, allowed="\t\n"))


def _format_html_cell(cell: Cell, tag: str, styles: list[str], is_narrow: bool = False) -> str:
    content = f"<b>{escape_html(cell.text)}</b>" if cell.is_bold else escape_html(cell.text)
    if cell.spread:
        content += f"{'<br>' if is_narrow else ' '}<small>±{escape_html(cell.spread)}</small>"
    if is_narrow and tag == "th":
        content = f'<span style="display:inline-block;writing-mode:vertical-rl;rotate:180deg">{content}</span>'
    if cell.color:
        styles = [*styles, f"background:{cell.color}", "color:#000", "border:1px solid #fff"]
    attribute = f' style="{";".join(styles)}"' if styles else ""
    return f"<{tag}{attribute}>{content}</{tag}>"


def _format_comments(notes: Iterable[str], packages: str) -> str:
    lines = [*(_escape_for_latex(note) for note in notes), f"Needs \\usepackage{{{packages}}}."]
    return "".join(f"% {line}\n" for line in lines)


def _format_tabular(table: Table, format_cell: Callable[[Cell], str]) -> str:
    def format_group(rows: list[list[Cell]]) -> str:
        return "".join(" & ".join(map(format_cell, row)) + " \\\\\n" for row in rows)

    body = "\\midrule\n".join(format_group(group) for group in [table.header, *table.groups])
    alignments = ("l" * table.label_column_count).ljust(len(table.headings), "r")
    return f"\\begin{{tabular}}{{{alignments}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}"


def _format_latex_cell(cell: Cell) -> str:
    return _format_cell(cell, _escape_for_latex, r"\textbf{{{}}}")


def _format_compact_latex_cell(cell: Cell) -> str:
    mean = _format_latex_cell(cell._replace(spread=""))
    return rf"{mean}$_{{\pm{_escape_for_latex(cell.spread)}}}$" if cell.spread else mean


def _format_cell(cell: Cell, escape: Callable[[str], str], bold_template: str) -> str:
    return bold_template.format(escape(cell.full_text)) if cell.is_bold else escape(cell.full_text)


def _escape_for_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", escape_unprintable(text, allowed="\t\n")).replace("\n", " ")


def _escape_for_latex(text: str) -> str:
    return escape_latex(escape_unprintable(text, allowed="\t\n"))
