"""How a rank words the exception that ended it."""

import pytest

from smdebug_stream.rank.crash.exceptions import format_error


def test_a_syntax_error_gives_its_message_and_not_the_code_that_it_quotes():
    with pytest.raises(SyntaxError) as raised:
        compile("x = = 1", "model.py", "exec")
    assert format_error(raised.value, 100) == "SyntaxError: invalid syntax"


def test_a_message_of_several_lines_is_kept_up_to_the_limit():
    assert format_error(ValueError("first\n  second"), 23) == "ValueError: first\n  sec"
