"""Starts the probe in every Python process of a job, then runs the sitecustomize that this one shadows.

A job may start tools on any Python, so this file keeps to syntax that even Python 2 parses.
"""

import os
import sys


def _start_probe(folder):  # type: ignore[no-untyped-def]
    import importlib.util

    # Loaded by path and under a private name: the ranks' environment need not have healrun installed.
    spec = importlib.util.spec_from_file_location("_healrun_probe", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package
    spec.loader.exec_module(package)
    package.install()


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 8) and "_HEALRUN_PLAN" in os.environ and "_healrun_probe" not in sys.modules:
    try:
        _start_probe(os.path.dirname(_here))  # type: ignore[no-untyped-call]
    except Exception as error:
        sys.stderr.write("healrun: this process runs without the probe: %r\n" % (error,))

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _this
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise

if "_HEALRUN_STANDBY" in os.environ:
    try:
        __import__("_healrun_probe.lifecycle.standby").lifecycle.standby.stand_by()
    except BaseException:  # it must never go on to run the script
        os._exit(1)
