"""A file's bytes as text and lines for the parsers, gzipped or not, in whichever encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import charset_normalizer

from ..errors import DataError, short
from ..fields import MAX_ROW_SIZE

CHUNK = 1 << 16  # Decoding megabytes at a time leaves holes in the heap that add up to the file's size.
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters"
_SAMPLE_BYTES = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's mark, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CODE_PAGES = [*(f"cp{page}" for page in range(1250, 1258)), "cp874", "cp932", "gb18030", "cp949", "cp950"]

# Nearly any bytes decode as cp1252. These are what other code pages then look like.
_LETTER = "A-Za-zÀ-ÖØ-öø-ÿ"
_NOT_WESTERN = re.compile(
    "[ÐÝÞðýþŠšŽžŸƒ\ufffd]"  # Letters that are rare in the West.
    "|[À-ÿ]{3}|[a-z][À-Þ]"  # A run of accented letters, or an accented capital within a word.
    f"|[À-ÿ][¢-©¬¯-±´-º¼-¿]|[{_LETTER}][¡-ª¬®-³µ¶¸-º¼-¿‚„†‡ˆ‰‹›˜][{_LETTER}]"  # A symbol within a word.  # noqa: RUF001
)
# cp1250 puts letters where cp1252 has letters, so only their company tells the two apart.
_WESTERN_ALPHABETS = ("àâçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúüºª", "áàâãçéêíóôõúüºª", "àèéìíòóùú", "åäæéöø")
_CENTRAL_ALPHABETS = ("áéíóöőúüű", "ăâîşţ", "čćđšž", "áäčďéěíĺľňóôŕřšťúůýž", "ąćęłńóśźż")


class ParsedRow(NamedTuple):
    """A row and the line that it starts on (0 if unknown), or why it could not be parsed."""

    line: int
    fields: object = None
    error: str = ""


def is_gzipped(path: Path) -> bool:
    """Whether the file's content says so, whatever its name."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """The file's content, unpacked if it is gzipped."""
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def chunks(path: Path) -> Iterator[bytes]:
    """The file's content, a piece at a time."""
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def open_text(path: Path, encoding: str) -> TextIO:
    """The file with any line ending as a newline. Bytes that do not decode spoil only their own row."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def limited_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one that is too long to hold."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        if len(line) <= MAX_ROW_SIZE or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)


def find_encoding(path: Path, fallback: str | None, say: Callable[[str], None]) -> str:
    """The encoding that the file marks, or UTF-8 if it is that, or `fallback`, or else a Windows code page."""
    start = next(chunks(path), b"")[:4]
    if marked := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if len(start) == 4 and b"\0" in start:  # A header or a bracket comes first, which in UTF-16 has zero bytes.
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    if _is_utf8(path):
        return "utf-8"
    return fallback or _guess_code_page(path, say)


def _is_utf8(path: Path) -> bool:
    """Whether the file is UTF-8, perhaps with some damage."""
    decoder, good, bad = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
    for chunk in chunks(path):
        text = decoder.decode(chunk)
        damaged = max(text.count("\ufffd") - chunk.count("\ufffd".encode()), 0)
        good, bad = good + len(text) - len(text.encode("ascii", "ignore")) - damaged, bad + damaged
    return bad <= good


def _guess_code_page(path: Path, say: Callable[[str], None]) -> str:
    sample = _lines_beyond_ascii(path)
    western, central = sample.decode("cp1252", "replace"), sample.decode("cp1250", "replace")
    if _NOT_WESTERN.search(western):
        candidates = _likely_code_pages(sample)
    elif western != central and _fits_one(central, _CENTRAL_ALPHABETS) and not _fits_one(western, _WESTERN_ALPHABETS):
        candidates = ["cp1250", "cp1252"]
    else:
        candidates = ["cp1252"]
    if len(candidates) != 1:
        readings = "".join(f" As {page} it holds {_example(sample, page)}." for page in candidates[:3] or ["cp1252"])
        raise DataError(
            f"it is not UTF-8, and its encoding is ambiguous.{readings} Set `data_encoding`, or save it as UTF-8"
        )
    example = _example(sample, candidates[0])
    say(f"it is not UTF-8, so it is read as {candidates[0]}. If {example} is wrong, set `data_encoding`")
    return candidates[0]


def _fits_one(text: str, alphabets: tuple[str, ...]) -> bool:
    letters = {character for character in set(text.lower()) if character.isalpha() and not character.isascii()}
    return any(letters <= set(alphabet) for alphabet in alphabets)


def _likely_code_pages(sample: bytes) -> list[str]:
    """The code pages that read `sample` about equally well, as different texts."""
    matches = list(charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False))
    rivals = [match for match in matches if match.chaos <= matches[0].chaos + 0.02]
    return [match.encoding for match in rivals if match.coherence >= matches[0].coherence - 0.1]


def _lines_beyond_ascii(path: Path) -> bytes:
    sample = b""
    with open_bytes(path) as file:
        while len(sample) < _SAMPLE_BYTES and (line := file.readline(CHUNK)):
            sample += b"" if line.isascii() else line
    return sample


def _example(sample: bytes, encoding: str) -> str:
    text = sample.decode(encoding, "replace")
    first = next((index for index, character in enumerate(text) if not character.isascii()), 0)
    return short(text[max(first - 15, 0) : first + 25].strip())
