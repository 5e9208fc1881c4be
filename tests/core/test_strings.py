import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from frida_jax.core.strings import decode_file_name, escape_unprintable, quote_value, truncate


@pytest.mark.parametrize(("text", "expected"), [("", ""), ("abcdef", "abcdef"), ("abcdefg", "abc...")])
def test_truncate_adds_ellipsis_only_above_max_length(text, expected):
    assert truncate(text, max_length=6) == expected


def test_quote_value_escapes_and_truncates():
    assert quote_value("a\nb") == r"'a\nb'"
    assert quote_value("x" * 1_000) == "'" + "x" * 76 + "..."


def test_escape_unprintable_escapes_control_characters_unless_allowed():
    text = "Zoë 東京\x1b[2J\r\n\N{RIGHT-TO-LEFT OVERRIDE}"
    assert escape_unprintable(text) == r"Zoë 東京\x1b[2J\r\n\u202e"
    assert escape_unprintable(text, allowed="\n") == "Zoë 東京\\x1b[2J\\r\n\\u202e"


@given(st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join))
def test_escape_unprintable_returns_printable_text(text):
    assert escape_unprintable(text).isprintable()


@pytest.mark.parametrize(("name_bytes", "expected"), [("café".encode(), "café"), (b"caf\xe9", r"caf\xe9")])
def test_decode_file_name_escapes_only_invalid_utf8(name_bytes, expected):
    assert decode_file_name(os.fsdecode(name_bytes)) == expected
