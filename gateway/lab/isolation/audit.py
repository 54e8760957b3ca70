"""Runs the test against a live deployment."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from gateway.config.fields import Secret
from gateway.config.schema import Config, local_url
from gateway.engines.canary import Isolation, Verdict
from gateway.engines.launch import default_chunk_tokens
from gateway.errors import ConfigError
from gateway.lab.extra import need
from gateway.lab.isolation.trials import Caller, RefusedError, run_trials
from gateway.lab.isolation.verdict import Audit, judge
from gateway.lab.progress import Notify, silent

TIMEOUT_S = 300
CHUNKS = 3  # Spyre saves time only on whole chunks, and always runs the last
DEFAULT_CHUNK_TOKENS = 512
SPARE_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Options:
    url: str | None = None
    model: str | None = None
    samples: int = 20
    prompt_tokens: int | None = None
    ca_file: Path | None = None


def verify(
    config: Config | None, keys: Sequence[str], options: Options, notify: Notify = silent
) -> Audit:
    need("scipy.stats")
    keys = keys or _readable_keys(config)
    if len(keys) != 2 or keys[0] == keys[1] or not all(map(_is_sendable, keys)):
        raise ConfigError("give the keys of two tenants: --key-file twice, or --key twice")
    with _connect(config, options) as http:
        try:
            return _audit([Caller(http, key) for key in keys], config, options, notify)
        except RefusedError as error:
            if error.status in (401, 403):
                raise ConfigError(f"the keys cannot be used: {error}") from None
            if Verdict(Isolation.LEAKS).explanation in str(error):
                return Audit("fail", f"The gateway's own test has shut the engine out. {error}")
            return Audit("inconclusive", f"The test could not run: {error}")


def _audit(
    callers: Sequence[Caller], config: Config | None, options: Options, notify: Notify
) -> Audit:
    first, second = (caller.contexts() for caller in callers)
    engines = [each for each in config.engines if each.task == "generate"] if config else []
    common = [name for name in [each.model for each in engines] or first if name in second]
    model = options.model or next((name for name in common if name in first), "")
    if model not in first or model not in second:
        raise ConfigError(f"these tenants do not both have the model `{model}`; see --model")
    chunks = [
        each.chunk_tokens or default_chunk_tokens(each, each.plugin)
        for each in engines
        if model in (each.model, *each.aliases)
    ]
    tokens = CHUNKS * max(chunks, default=DEFAULT_CHUNK_TOKENS)
    if context := first[model]:
        tokens = min(tokens, max(context - SPARE_TOKENS, context // 2))
    trials = run_trials(callers, model, options.prompt_tokens or tokens, options.samples, notify)
    return judge(trials, model, [each.name for each in engines])


def _readable_keys(config: Config | None) -> list[str]:
    """The keys of the first two cache groups that keep one in a file or a variable."""
    if config is None:
        return []
    by_group: dict[str, Secret] = {}
    for name, tenant in config.tenants.items():
        for key in tenant.keys:
            if not key.sha256 and not tenant.disabled:
                by_group.setdefault(config.cache_group(name), key)
    return [key.read() for key in list(by_group.values())[:2]]


def _is_sendable(key: str) -> bool:
    """The HTTP client would quote a key that it cannot send."""
    return bool(key) and key.isascii() and key.isprintable() and key == key.strip()


def _connect(config: Config | None, options: Options) -> httpx.Client:
    try:
        trusted = ssl.create_default_context(cafile=options.ca_file)
        url = (options.url or _url_of(config)).rstrip("/").removesuffix("/v1")
        return httpx.Client(base_url=url, verify=trusted, timeout=TIMEOUT_S, trust_env=False)
    except httpx.InvalidURL as error:
        raise ConfigError(f"--url: {error}") from None
    except OSError as error:
        raise ConfigError(f"--ca-file: {error}") from None


def _url_of(config: Config | None) -> str:
    if config is None:
        raise ConfigError("say where the gateway is, with --config or --url")
    return local_url(config.server.host, config.server.port, config.server.tls)
