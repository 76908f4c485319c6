"""Checks a checkpoint file's bytes. Nothing here unpickles anything."""

import json
import os
import struct
import zipfile
import zlib
from typing import IO

_CHUNK = 1 << 20
_LONGEST_PICKLE_SEARCHED = 64 << 20
_LONGEST_JSON = 64 << 20
_MOST_UNPACKED = 64 << 20  # beyond 16 times the file's size
_READ_BY_TORCH = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, struct.error)


def flaw_in(path: str, saved_whole: bool) -> str | None:
    """What is wrong with the file, to follow the word "it". `saved_whole`: we saw its save complete."""
    try:
        with open(path, "rb") as file:
            head = file.read(4)
            if head == b"PK\x03\x04":
                return None if str(path).endswith(".distcp") else _flaw_in_zip(file, saved_whole)
            if head and ".safetensors" in os.path.basename(path):
                return _flaw_in_safetensors(file)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if not head:
        return "is empty"
    # torch's old format, and anything compressed, have no checksums that could be tested here.
    return "is not a checkpoint" if not saved_whole and not any(head) else None


def flaw_in_sidecar(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            content = file.read(_LONGEST_JSON + 1)
        if content and path.endswith(".json") and len(content) <= _LONGEST_JSON:
            json.JSONDecoder().raw_decode(content.decode("utf-8-sig", "replace").lstrip())
    except (OSError, ValueError, RecursionError):
        return "was only partly saved"
    return None if content else "is empty"


def holds_optimizer(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [entry for entry in archive.infolist() if entry.filename.endswith("data.pkl")]
            readable = (entry for entry in pickles[:1] if entry.compress_type in _READ_BY_TORCH)
            return any(b"param_groups" in archive.open(entry).read(_LONGEST_PICKLE_SEARCHED) for entry in readable)
    except (OSError, *_DAMAGE):
        return False


def stamp_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _flaw_in_safetensors(file: IO[bytes]) -> str | None:
    """The format has no checksums, but its header says how long the file must be."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _LONGEST_JSON)))
        end = max((entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"), default=0)
        return None if file.seek(0, os.SEEK_END) == 8 + length + end else "is cut short"
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        return "has a damaged header"


def _flaw_in_zip(file: IO[bytes], saved_whole: bool) -> str | None:
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE:
        # A file that ends as it was saved, yet cannot be listed, is one that only torch's own reader takes.
        return None if saved_whole else "is cut short"
    entries = archive.infolist()
    if not any(entry.filename.endswith("data.pkl") for entry in entries):
        return "was only partly saved"
    if any(entry.compress_type not in _READ_BY_TORCH for entry in entries):
        return "is not a checkpoint"
    if not any(entry.CRC for entry in entries):  # saved under set_crc32_options(False)
        return None
    # torch.save does not compress. Records that are packed, or overlap, could take hours to read.
    if sum(entry.file_size for entry in entries) > _MOST_UNPACKED + 16 * os.fstat(file.fileno()).st_size:
        return None if saved_whole else "is not a checkpoint"
    try:
        for entry in entries:
            with archive.open(entry) as record:
                while record.read(_CHUNK):
                    pass
    except _DAMAGE:
        return "fails its CRC check"
    return None
