"""Shell completion. It is written from the tables of commands and flags, so pressing Tab starts no Python."""

from collections.abc import Mapping, Sequence

from . import flags

_BASH = """\
_healrun() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} choices
    case ${{COMP_WORDS[1]}} in
{cases}
    *) choices="{launch}" ;;
    esac
    if [[ $word != -* ]]; then
        choices=
        ((COMP_CWORD == 1)) && choices="{commands}"
        COMPREPLY=($(compgen -W "$choices" -- "$word"))
        ((COMP_CWORD == 1)) && COMPREPLY+=($(compgen -f -X '!*.py' -- "$word"))
    else
        COMPREPLY=($(compgen -W "$choices" -- "$word"))
    fi
    return 0
}}
complete -o default -F _healrun healrun
"""


def script(shell: str, commands: Mapping[str, Sequence[str]]) -> str:
    """`commands` has each command's own options, and none for those that take a launch's flags."""
    launch = [f"--{flag.name}" for flag in (*flags.OURS, *flags.TORCHRUN, flags.HELP)]
    if shell == "fish":
        lines = [f"complete -c healrun -n __fish_use_subcommand -a '{' '.join(commands)}'"]
        own = " ".join(name for name, options in commands.items() if options)
        lines += [f"complete -c healrun -n 'not __fish_seen_subcommand_from {own}' -l {o[2:]}" for o in launch]
        for name, options in commands.items():
            lines += [f"complete -c healrun -n '__fish_seen_subcommand_from {name}' -l {o[2:]}" for o in options]
        return "\n".join(lines) + "\n"
    cases = "\n".join(f'    {name}) choices="{" ".join(options)}" ;;' for name, options in commands.items() if options)
    text = _BASH.format(cases=cases, launch=" ".join(launch), commands=" ".join(commands))
    return f"autoload -U +X compinit bashcompinit && compinit && bashcompinit\n{text}" if shell == "zsh" else text
