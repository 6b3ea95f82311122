"""How a failure leaves the process: 2 for bad input, 1 for anything else."""

import contextlib
import sys
from collections.abc import Iterator

from forge_ray.errors import ForgeError
from forge_ray.metrics.lines import printable
from forge_ray.metrics.secrets import redact


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (ForgeError, OSError) as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, ForgeError) else 1)
