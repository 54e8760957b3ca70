"""An engine container's health check. It needs only Python's standard library.

vLLM's `/health` stays 200 when the engine hangs or leaks, and only the gateway sees those. But
a gateway that is stopped, or has not yet met the engine, is no reason to reload a model.
"""

import os
import sys
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

TIMEOUT_S = 10
NEEDS_RESTART = ("hung", "leaking")


def ask(url: str) -> tuple[int, str]:
    """The status and body of the reply. The status is 0 if there is none."""
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_S) as reply:
            return reply.status, ""
    except HTTPError as refusal:
        return refusal.code, refusal.read().decode(errors="replace").strip()
    except (OSError, HTTPException):
        return 0, ""


def main() -> None:
    if ask(os.environ.get("ENGINE_HEALTH_URL", "http://127.0.0.1:8000/health"))[0] != 200:
        sys.exit("the engine does not answer")
    if "--starting" in sys.argv:
        return  # the gateway's verdict may still be about the previous run
    status, verdict = ask(os.environ["ENGINE_VERDICT_URL"])
    if status == 503 and verdict in NEEDS_RESTART:
        sys.exit(f"the gateway finds the engine {verdict}")


if __name__ == "__main__":
    main()
