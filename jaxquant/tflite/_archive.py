"""The zip archive that may follow a model's flatbuffer, with files such as its labels."""

import io
import zipfile
import zlib
from collections.abc import Sequence


def read_archive(data: bytes) -> tuple[tuple[str, bytes], ...]:
    """Returns the name and the bytes of each file, if there is an archive."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return ()  # Weights may look like the end of an archive by chance.
    with archive:
        entries = archive.infolist()
        if (size := sum(entry.file_size for entry in entries)) > 16 * len(data) + 2**28:
            raise ValueError(f"its {len(data)} bytes would become {size} bytes of appended files")
        try:
            return tuple((entry.filename, archive.read(entry)) for entry in entries)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"its appended files are damaged: {error}") from None


def with_archive(data: bytes, files: Sequence[tuple[str, bytes]]) -> bytes:
    """Appends the files without compression, since devices read them in place."""
    if not files:
        return data
    (stream := io.BytesIO()).write(data)
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files:
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()
