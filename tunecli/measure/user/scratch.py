"""A folder for compilers' files that is removed however the run ends."""

import os
import subprocess
import tempfile
import weakref
from pathlib import Path

from tunecli.errors import DeviceError

ARCHIVE = "kernel.zip"
# A worker that is killed with its parent may still be writing when the first attempt comes.
_JANITOR = 'read -r _; PATH=/usr/bin:/bin:$PATH; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


class Scratch:
    """It starts with the kernel's archive, which is too large to send to each new worker."""

    def __init__(self, archive: bytes) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tunecli-")).absolute()
        # Its input ends when this process does, even by SIGKILL.
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # A cluster's worker drops its measurer without closing it.
        self.close = weakref.finalize(self, _dismiss, janitor, os.getpid())
        try:
            (self.folder / ARCHIVE).write_bytes(archive)
        except OSError as error:
            self.close()
            raise DeviceError(
                f"cannot write the kernel's arguments to {self.folder.parent}: {error.strerror}; "
                "make room there, or set TMPDIR to another folder"
            ) from error


def _dismiss(janitor: "subprocess.Popen[bytes]", owner: int) -> None:
    # A forked child holds the pipe too, so the end of the input is not waited for.
    if os.getpid() == owner:
        janitor.communicate(b"\n")
