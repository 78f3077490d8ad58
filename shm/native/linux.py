"""Linux's numbers that some builds of Python have no name for, such as conda-forge's."""

import platform
from typing import Final

SYS_FUTEX: Final = 98 if platform.machine() == "aarch64" else 202
# Not the private operations: the sleeper and the waker are different processes.
FUTEX_WAIT: Final = 0
FUTEX_WAKE: Final = 1

F_OFD_GETLK: Final = 36
F_OFD_SETLK: Final = 37
F_OFD_SETLKW: Final = 38

MADV_HUGEPAGE: Final = 14
MADV_DONTDUMP: Final = 16
MADV_POPULATE_WRITE: Final = 23  # Since Linux 5.14.

PR_SET_PDEATHSIG: Final = 1
