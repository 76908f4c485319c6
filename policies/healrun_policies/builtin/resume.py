"""Causes with no cure of their own: resume, and back off on repeats."""

import re
from collections.abc import Iterator

from ..model import stacks
from ..model.causes import Cause
from ..model.evidence import Diagnosis
from ..model.history import History
from ..model.plan import Plan
from ..model.policy import Ladder, cures, own_exit_code, plain_resume
from ..model.signatures import Advice, Signature, Source, Strength, Symptom, Weight

SIGNATURES = {
    Cause.SEGFAULT: [
        Signature(
            r"killed by signal: (Segmentation fault|Illegal instruction|Floating)",
            "native code crashes in a loader worker: num_workers=0 shows the line; "
            "if it is OpenCV's, call cv2.setNumThreads(0), or start the workers with spawn",
        )
    ],
    Cause.KILLED: [
        Signature(
            r"DataLoader worker \(pid.{0,300}\) (is killed by signal|exited unexpectedly)", strength=Strength.BROAD
        ),
        Signature(
            r"DUE TO NODE FAILURE",
            "a node failed: requeue the job and resume, and exclude that node",
            source=Source.LOG,
            weight=Weight.STOPPED,
        ),
    ],
}
_WHAT_WOULD_TELL = (
    "read every rank's output for the first error, run with NCCL_DEBUG=WARN, or run the job under healrun"
)


def _where_to_look(symptom: Symptom) -> Iterator[str]:
    if "DataLoader worker" in symptom.message:
        yield "a loader worker died: num_workers=0 shows its error; most often memory or /dev/shm (--shm-size) is short"
        return
    frames = stacks.in_traceback(symptom.frames)
    library = re.search(r"-packages/(\w+)", frames[0].file) if frames else None
    if library and not re.search(r"torch/distributed/|ChildFailed", frames[0].file + symptom.message):
        yield f"the error was raised inside {library[1]}: check what it is given, and upgrade or downgrade it"
        yield f"to learn more, {_WHAT_WOULD_TELL}"


def _by_its_signal(symptom: Symptom) -> Iterator[str]:
    if re.search(r"SIGFPE|: ?-8\b|= -8\b|Floating", symptom.message):
        yield "SIGFPE is native code that divides by zero, as some cuBLAS builds do: upgrade CUDA, cuBLAS or torch"
    elif re.search(r"SIGILL|: ?-4\b|= -4\b|Illegal instruction", symptom.message):
        yield "a library was compiled for another CPU: rebuild it on this node, and clear ~/.cache/torch_extensions"


ADVICE = {
    Cause.KILLED: Advice(
        "find what sent the signal: the kernel's log (dmesg), the scheduler, another user",
        "resume from the last good checkpoint",
        meaning="A process was killed by a signal from outside, or a node's processes died.",
    ),
    Cause.SEGFAULT: Advice(
        "PYTHONFAULTHANDLER=1 shows the line that calls the native code that crashes; "
        "reinstall or rebuild that library for this version of torch and CUDA",
        "show its stack, and resume from the last good checkpoint",
        _by_its_signal,
        meaning="A process crashed in native code.",
    ),
    Cause.UNKNOWN: Advice(
        f"what is shown does not tell the cause: {_WHAT_WOULD_TELL}",
        "restart the job from its last good checkpoint, and show each rank's exit and error",
        _where_to_look,
        meaning="The evidence fits no other cause.",
    ),
}


@cures(*ADVICE)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    if diagnosis.cause == Cause.UNKNOWN and diagnosis.known.deliberate:
        return [own_exit_code()]
    if diagnosis.cause == Cause.UNKNOWN and diagnosis.known.error:
        return []  # it may be a bug, whoever's it is
    fix = "run with NCCL_DEBUG=WARN, and read each rank's last output" if diagnosis.cause == Cause.UNKNOWN else ""
    return plain_resume(diagnosis, history, fix or ADVICE[diagnosis.cause].fix)
