"""How a failure leaves the process: 2 for bad input, 1 for anything else."""

import contextlib
import sys
from collections.abc import Iterator

from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.lines import printable
from forge_ray.metrics.secrets import redact


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (ForgeError, OSError) as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, ForgeError) else 1)
    except UnicodeEncodeError as error:
        if sys.getfilesystemencoding() == "utf-8":
            raise
        print(
            f"error: This locale cannot write {error.object[error.start]!a}. Set PYTHONUTF8=1.",
            file=sys.stderr,
        )
        sys.exit(BadInput.exit_code)
