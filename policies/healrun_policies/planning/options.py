"""Recognises, among the options of a script's parser, the one that makes it resume."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..model.evidence import Option

_THING = r"(checkpoint|ckpt|chkpt|snapshot|model|state|training|train|run|last|latest)"
_PLACE = r"(path|file|dir|folder)"
_RESUME = re.compile(rf"(auto_?)?(resume|restore|continue|restart)(_?from)?(_?{_THING})?(_?{_PLACE})?")
_CHECKPOINT = re.compile(rf"(load|from|(load_?|from_)?(checkpoint|ckpt|snapshot))(_?{_PLACE})?")
_SAYS_RESUME = re.compile(r"resum|continu|restor", re.IGNORECASE)
_SAYS_OTHERWISE = re.compile(r"sav|writ|output|stor|pre-?train|eval|test|fine-?tun|teacher", re.IGNORECASE)
_SAYS_FOLDER = re.compile(
    r"^(?!.*\bfile\b).*(checkpoint (dir|folder)|(directory|folder) (of|to resume))", re.IGNORECASE
)
_SAYS_AFRESH = re.compile(r"scratch|fresh|delet|remov|ignor|overwrit|instead|\bnot\b|n't", re.IGNORECASE)
_RESUME_CHOICES = ("resume", "auto", "latest", "last", "continue", "true", "yes")


@dataclass(frozen=True)
class ResumeOption:
    """This is the option by which the script can be told to resume, and the value that it takes."""

    option: Option
    value: str  # a template, as for --resume-arg; empty for a switch

    def __str__(self) -> str:
        return f"{self.option.flag} {self.value}".strip()


def find_resume_option(options: Iterable[Option]) -> ResumeOption | None:
    found = [ranked for option in options if option.flag and (ranked := _rank(option))]
    return min(found, key=lambda ranked: ranked[0])[1] if found else None


def _rank(option: Option) -> tuple[int, ResumeOption] | None:
    """Return how to use this option, with a number that is lower the surer and more exact that way is."""
    name = option.flag.lstrip("-").replace("-", "_").lower()
    named = bool(_RESUME.fullmatch(name) or _RESUME.fullmatch(option.dest.lower()))
    if "restart" in name and (not _SAYS_RESUME.search(option.help) or _SAYS_AFRESH.search(option.help)):
        return None  # to many scripts it means: wipe the output and begin again
    path = "{folder}" if name.endswith(("dir", "folder")) or _SAYS_FOLDER.search(option.help) else "{checkpoint}"
    if option.choices:
        wanted = _RESUME_CHOICES if named else () if "wandb" in name else ("resume",)
        choice = next((c for word in wanted for c in option.choices if c.lower() == word), None)
        return (2, ResumeOption(option, choice)) if choice else None
    if named and option.kind == "text":
        return 0, ResumeOption(option, path)
    if named and option.kind in ("switch", "bool"):
        return 1, ResumeOption(option, "" if option.kind == "switch" else "True")
    if named and option.kind == "int" and name == "resume" and option.value == 0 and "epoch" not in option.help:
        return 3, ResumeOption(option, "1")
    if option.kind == "text" and _CHECKPOINT.fullmatch(name):
        # Such a name may just as well say where to save, and changing that would move the job's output.
        says_resume = _SAYS_RESUME.search(option.help)
        says_otherwise = _SAYS_OTHERWISE.search(option.help)
        if not option.value and (says_resume or not (says_otherwise or path == "{folder}")):
            return 4, ResumeOption(option, path)
    return None
