"""Escapes any Unicode text as ASCII LaTeX that pdflatex compiles without packages."""

import itertools
import re
import unicodedata

from pylatexenc.latexencode import get_builtin_uni2latex_dict

_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",  # After ! or ?, it would form a ligature.
    "[": "{[}",  # After \\, these would start an argument.
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
    "\n": " ",
    "\t": " ",
}
# The characters whose pylatexenc macros the LaTeX kernel defines. The others need amssymb, tipa, T2A fonts and so on.
_KERNEL_CHARACTER = re.compile(
    "[\u00a0-\u0148\u014a-\u0192"  # Latin.
    "\u0386-\u038f\u0391-\u03d1ϕϖϱϵ"  # Greek.
    "\u2000-\u2010\u2012-\u2033\u2039-\u20b1"  # Punctuation, superscripts, subscripts and currencies.
    "℃℉ℏℓ№™ℵ←-↙↦↩↪⇌⇐-⇕⟵-⟼∀∂∃∆-∍∏-∓∗-∞∠∣∥∧-∫∮∼≀-≅≈≉≍≐≔≕≠-≥≪≫≺≻⊂-⊇⊎⊑-⊙⊢-⊥⋀-⋆⋈⋮⋯⋱⌈-⌋△▽○◦◯⟨⟩⪯⪰]"
)
_T1_CHARACTERS = "«»‹›‚„ÐðÞþĐđŊŋĄąĘęĮįŲų"  # The default font encoding, OT1, lacks them.
_MACROS = get_builtin_uni2latex_dict()


def escape_latex(text: str) -> str:
    """Escape text for a table cell.

    Args:
        text: Any text. LaTeX commands in it are typeset, not executed.

    Returns:
        ASCII LaTeX. A character with no form in the LaTeX kernel appears as its code point, such as `[U+4E2D]`.
    """
    escaped = [_escape_character(character) for character in unicodedata.normalize("NFC", text)]
    # Braces keep consecutive hyphens from forming a dash.
    return "".join(
        f"{current}{{}}" if current.endswith("-") and following.startswith("-") else current
        for current, following in itertools.pairwise([*escaped, ""])
    )


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii() and character.isprintable():
        return character
    if _KERNEL_CHARACTER.match(character) and (macro := _MACROS.get(ord(character))):
        encoding = r"\fontencoding{T1}\selectfont" if character in _T1_CHARACTERS else ""
        return f"{{{encoding}{macro}}}"
    if (equivalent := unicodedata.normalize("NFKC", character)) != character:  # Such as R for ℝ.
        return escape_latex(equivalent)
    return f"{{[U+{ord(character):04X}]}}"
