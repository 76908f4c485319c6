"""The names by which the supervisor and the probe find each other in a process."""

import os
import signal

PROBE = os.path.dirname(os.path.dirname(__file__))  # the folder of all the probe's code
PLAN_VARIABLE = "_HEALRUN_PLAN"
STANDBY_VARIABLE = "_HEALRUN_STANDBY"  # the descriptor of a standby's line to the supervisor
DUMP_SIGNAL = signal.SIGRTMIN + 9  # real-time signals are the ones that scripts do not use
