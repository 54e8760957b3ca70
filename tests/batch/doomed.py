"""A gateway that kills itself on a given call: `doomed.py CONFIG [FUNCTION CALLS]`."""

import os
import pkgutil
import signal
import sys

from gateway.batch import run
from gateway.cli import app


def die_after(name, calls):
    """The function has done its work, but no transaction around it has been committed."""
    owner, _, attribute = name.rpartition(".")
    original, made = pkgutil.resolve_name(name), []

    def doomed(*arguments, **options):
        result = original(*arguments, **options)
        made.append(None)
        if len(made) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(pkgutil.resolve_name(owner), attribute, doomed)


if __name__ == "__main__":
    run.CHECKPOINT_S = 0.05
    if len(sys.argv) > 2:
        die_after(sys.argv[2], int(sys.argv[3]))
    app(["serve", "--config", sys.argv[1]])
