"""Writes a wheel, as the "Binary distribution format" specification lays it out."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
import stat
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from fmhagen.build_support.errors import SettingError
from fmhagen.build_support.workspace import write_output

ANY_PLATFORM = "any"
_FILE_MODE = stat.S_IFREG | 0o644
_UNIX = 3  # zip's number for the system whose permission bits an entry has


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    summary: str
    platform: str = ANY_PLATFORM

    @property
    def stem(self) -> str:
        return f"{escaped(self.name)}-{self.version}"

    @property
    def tag(self) -> str:
        return f"py3-none-{self.platform}"


def own_version() -> str:
    try:
        return metadata.version("fmhagen")
    except metadata.PackageNotFoundError:
        raise SettingError(
            "this copy of fmhagen is not installed, so it has no version; "
            "run `pip install -e .` in its folder"
        ) from None


def escaped(name: str) -> str:
    """A distribution's name as it stands in file names."""
    return re.sub(r"[-_.]+", "_", name).lower()


def write_wheel(distribution: Distribution, files: Mapping[str, bytes], folder: Path) -> Path:
    """Equal files give an equal wheel, since entries are sorted and have no time."""
    info = f"{distribution.stem}.dist-info"
    entries = dict(sorted(files.items()))
    entries |= {f"{info}/{name}": text.encode() for name, text in _metadata(distribution, files)}
    entries[f"{info}/RECORD"] = _record(entries, f"{info}/RECORD")
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = _UNIX, _FILE_MODE << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    path = folder / f"{distribution.stem}-{distribution.tag}.whl"
    write_output(path, data.getvalue())
    return path


def _metadata(distribution: Distribution, files: Mapping[str, bytes]) -> list[tuple[str, str]]:
    version = own_version().partition("+")[0]  # `>=` takes no local version
    core = {
        "Metadata-Version": "2.1",
        "Name": distribution.name,
        "Version": distribution.version,
        "Summary": distribution.summary,
        "Requires-Dist": f"fmhagen[torch]>={version}",
    }
    wheel = {
        "Wheel-Version": "1.0",
        "Generator": f"fmhagen {version}",
        "Root-Is-Purelib": str(distribution.platform == ANY_PLATFORM).lower(),
        "Tag": distribution.tag,
    }
    # Python 3.10's packages_distributions(), which Transformers calls, reads only top_level.txt.
    top_level = sorted({name.partition("/")[0].removesuffix(".py") for name in files})
    return [
        ("METADATA", _headers(core)),
        ("WHEEL", _headers(wheel)),
        ("top_level.txt", "".join(f"{name}\n" for name in top_level)),
    ]


def _headers(fields: Mapping[str, str]) -> str:
    return "".join(f"{name}: {' '.join(value.split())}\n" for name, value in fields.items())


def _record(entries: Mapping[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    for name, content in entries.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
        table.writerow([name, f"sha256={digest.decode()}", len(content)])
    table.writerow([own_name, "", ""])
    return text.getvalue().encode()
