"""Finds the signatures that a message matches, and the advice that follows from them."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..builtin import ADVICE, SIGNATURES
from ..model.causes import SECONDARY_CAUSES, Cause
from ..model.signatures import Signature, Source, Strength, Symptom

IN_A_RANK = (Source.RAISED, Source.PRINTED)
# Exceptions whose message is a name of the user's choosing, whatever words that name holds.
NAMES_SOMETHING = re.compile(r"(Key|Attribute|Name|ModuleNotFound|FileNotFound|Syntax|UnboundLocal)Error\b")
_LONGEST = 6000  # characters of a message from a log
_MOST_FIXES = 3


class Match(NamedTuple):
    """This is a signature that a message has matched."""

    cause: Cause
    signature: Signature
    groups: dict[str, str]

    @property
    def fix(self) -> str:
        return self.signature.fix.format(**self.groups)


def _precedence(entry: tuple[Cause, Signature]) -> tuple[bool, bool, Strength]:
    cause, signature = entry
    return signature.strength is Strength.WORD, cause in SECONDARY_CAUSES, signature.strength


_IN_ORDER = sorted(SIGNATURES, key=_precedence)


@functools.cache
def compile_patterns() -> None:
    """Do ahead of time what would otherwise be a third of the first warm restart."""
    for _, signature in _IN_ORDER:
        if signature.source in IN_A_RANK:
            _compiled(signature.pattern)


def matches(symptom: Symptom, sources: Sequence[Source] = IN_A_RANK, wrapped: bool = False) -> Iterator[Match]:
    """Yield the best first. `wrapped` is for a log, whose lines a terminal or a web page may have broken anywhere."""
    candidates = _by_pattern(symptom.message, tuple(sources), wrapped)
    return (match for match in candidates if _conditions_hold(match.signature, symptom))


@functools.lru_cache(maxsize=32)  # a message is asked about several times, and many ranks have the same one
def _by_pattern(message: str, sources: tuple[Source, ...], wrapped: bool) -> list[Match]:
    candidates = []
    spaced = " ".join(line.strip() for line in message.splitlines())[:_LONGEST] if wrapped else message
    squeezed = "".join(message.split())[:_LONGEST]
    names_something = NAMES_SOMETHING.match(message)
    for cause, signature in _IN_ORDER:
        pattern = signature.pattern
        if signature.source not in sources or (names_something and not pattern.startswith("^")):
            continue
        if wrapped and (signature.strength is Strength.WORD or signature.source is Source.LOG):
            found = _compiled(pattern).search(message.partition("\n")[0])  # a progress line may follow it
        else:
            found = _compiled(pattern).search(spaced)
            if wrapped and not found and "\n" in message:
                found = _without_spaces(pattern).search(squeezed)
        if found:
            candidates.append(Match(cause, signature, {name: text[:200] for name, text in found.groupdict("").items()}))
    return candidates


def best_match(symptom: Symptom, sources: Sequence[Source] = IN_A_RANK, wrapped: bool = False) -> Match | None:
    return next(matches(symptom, sources, wrapped), None)


def cause_of(message: str) -> Cause | None:
    found = best_match(Symptom(message))
    return found.cause if found else None


def specific_fix(cause: Cause, symptoms: Sequence[Symptom], sources: Sequence[Source], wrapped: bool = False) -> str:
    """Return what the evidence itself suggests, which may be nothing. The first symptom is the most telling."""
    found = [match for symptom in symptoms for match in matches(symptom, sources, wrapped) if match.cause == cause]
    of_signatures = _distinct(match.fix for match in found if match.fix)[:_MOST_FIXES]
    return "; ".join(_distinct([*of_signatures, *(ADVICE[cause].details(symptoms[0]) if symptoms else ())]))


def _distinct(fixes: Iterable[str]) -> list[str]:
    """Ranks say the same thing with other numbers."""
    by_words: dict[str, str] = {}
    for fix in fixes:
        by_words.setdefault(re.sub(r"\d+", "", fix), fix)
    return list(by_words.values())


def _conditions_hold(signature: Signature, symptom: Symptom) -> bool:
    everything = "\n".join(symptom)
    if signature.frames and not _compiled(signature.frames).search(f"{symptom.frames}\n{symptom.message}"):
        return False
    if signature.nearby and not _compiled(signature.nearby).search(everything):
        return False
    if signature.unless and _compiled(signature.unless).search(everything):
        return False
    return not signature.when or bool(signature.when(symptom))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.MULTILINE)


@functools.cache
def _without_spaces(pattern: str) -> re.Pattern[str]:
    return re.compile(re.sub(r" [?*+]?", "", pattern))
