"""A Python file's bytes as text, as the interpreter reads them."""

import io
import re
import tokenize

_DECLARATION = re.compile(r"\A((?:[^\n]*\n)??[ \t\f]*#[^\n]*?coding[:=][ \t]*)[-\w.]+")


def decode(data: bytes) -> str:
    """The text will be kept and written as UTF-8, so a declaration is changed to say so. Errors start with a line."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise ValueError("1: this is UTF-16, not UTF-8 text; save the file as UTF-8")
    advice = "save the file as UTF-8"
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data.decode(encoding)
    except (SyntaxError, LookupError) as error:
        raise ValueError(f"1: {error}; {advice}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{line}: this is not {encoding.upper().removesuffix('-SIG')} text; {advice}") from None
    return text if encoding.startswith("utf-8") else _DECLARATION.sub(r"\1utf-8", text)
