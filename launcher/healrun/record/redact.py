"""Keeps secrets out of the record. They are known by the name that they were given under, or by their look."""

import itertools
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

BLOT = "***"

# "token" must end the name: --tokenizer and --max-tokens are no secrets.
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private|wandb)[-_]?key"
    r"|signature|notify|webhook(?:[-_]url)?)"
)
_SECRET_NAME = re.compile(rf"(?<!pad.)(?<!eos.)(?<!bos.){_NAME}$", re.IGNORECASE)
# Under such a name, as under HF_TOKEN_2 or --key, a value is a secret only if it looks random.
_DOUBTFUL_NAME = re.compile(r"(?i)(^|[-_.])(token|secret|pass|password|creds?|key|auth|cookie|webhook|dsn)([-_]|\d*$)")
_IN_A_URL = re.compile(
    rf"(?i)://[^/\s:]{{0,256}}:([^/\s]{{1,512}})@|[?&](?:[\w-]{{0,32}}{_NAME}|sig|key|auth)=([^&\s]+)"
)
_PATTERNS = [
    re.compile(rf"""(?i)({_NAME}['"]?(?: ?= ?|['"]: ?|: (?=[\w-]{{8}}))['"]?)[^\s'"&,)]+"""),
    re.compile(r"(://)[^/\s]{1,512}(?=@)"),
    re.compile(r"""(?i)([?&](?:sig|key|auth|code)=)[^\s'"&,)]+"""),
    re.compile(r"(hooks\.slack\.com/\w+/|/api/webhooks/|api\.telegram\.org/bot)[\w/:-]+"),
    re.compile(r"(?i)(\bbearer |authorization\W{1,5}basic )[\w.~+/=-]{8,}"),
    re.compile(
        r"()\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|AIza)[\w-]{20,})"
    ),
    re.compile(r"()\b(?:A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,512}\.eyJ[\w.-]+)"),
]
_SHORTEST_SECRET = 6  # a shorter value, such as "true", would blot out innocent text
_WORD = re.compile(r"[A-Za-z0-9]{8,}")


class Redactor:
    """The redactor takes tokens and passwords out of whatever healrun stores or sends."""

    def __init__(self, env: Mapping[str, str], command: Sequence[str]) -> None:
        self._secrets: list[str] = []
        self._random_parts: set[str] = set()
        self.learn([*env.items(), *(word.partition("=")[::2] for word in command)])
        # A word that is no flag may be a key, as in `HUB.TOKEN abc`, or only the name of a file.
        pairs = itertools.pairwise(command)
        self.learn((name if name[:1] == "-" or _SECRET_NAME.search(name) else "", value) for name, value in pairs)

    def learn(self, named_values: Iterable[tuple[str, str]]) -> None:
        for name, value in named_values:
            in_urls = (part for found in _IN_A_URL.findall(value) for part in found if not part.isalpha())
            self.add([spelling for part in in_urls for spelling in (part, urllib.parse.unquote(part))])
            named = _SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _random_parts(value))
            if named and not value.startswith("--"):
                self.add([value])

    def add(self, secrets: Sequence[str]) -> None:
        for secret in (secret for secret in secrets if len(secret) >= _SHORTEST_SECRET):
            spellings = secret, repr(secret)[1:-1], urllib.parse.quote(secret, safe="", errors="replace")
            self._secrets = sorted({*self._secrets, *spellings}, key=len, reverse=True)
            self._random_parts.update(_random_parts(secret))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: BLOT if _SECRET_NAME.search(str(key)) else self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            flags = [isinstance(v, str) and v[:2] == "--" and bool(_SECRET_NAME.search(v)) for v in value]
            return [BLOT if hide else self(item) for hide, item in zip([False, *flags], value, strict=False)]
        if not isinstance(value, str):
            return value
        for secret in self._secrets:
            value = value.replace(secret, BLOT)
        for pattern in _PATTERNS:
            value = pattern.sub(rf"\g<1>{BLOT}", value)
        return _WORD.sub(lambda word: BLOT if self._is_cut_from_a_secret(word[0]) else word[0], value)

    def _is_cut_from_a_secret(self, word: str) -> bool:
        """A long message is cut before it gets here. A plain word or number is more likely part of a path."""
        plain = word.isdigit() or (word.isalpha() and word.islower())
        return not plain and any(part.startswith(word) or part.endswith(word) for part in self._random_parts)


def _random_parts(value: str) -> list[str]:
    parts = [word for word in _WORD.findall(value) if len(word) >= 16 and not (word.isalpha() or word.isdigit())]
    return [] if parts and os.path.exists(value) else parts
