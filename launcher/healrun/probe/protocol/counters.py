"""The layout of a process's counters: shared memory that costs no message, and outlasts a SIGKILL."""

from enum import IntEnum


class Counter(IntEnum):
    """Each of these is the place of one signed 64-bit number."""

    # Any change in the first six is activity.
    STEPS = 0
    BACKWARDS = 1
    BATCHES = 2
    FORWARDS = 3
    ENQUEUED = 4  # collectives
    COMPLETED = 5

    BEATS = 6
    BEATS_WAITING = 7  # in a collective
    IN_BACKWARD = 8
    FETCHING = 9
    FETCH_NS = 10
    BATCHES_AT_STEP = 11
    RAN_OUT_AFTER = 12  # batches, if a loader has just ended

    # Of the fetch under way.
    SAMPLE = 13  # its index plus one
    BATCH_KEY = 14
    DATASET_SIZE = 15

    # The supervisor sets these, to have the heartbeat describe the rank.
    ASKED = 16
    HUNG = 17

    IN_TEARDOWN = 18  # in destroy_process_group
    FAILED_TEARDOWN = 19  # and with an exception in hand

    PASS_LENGTH = 20  # batches, of the latest pass for training; 0 if it has no length
    LAST_SAVE = 21  # the supervisor sets it to the steps made when any rank of the job last saved

    MODEL_KIND = 22  # a checksum of the trained weights' shapes
    # The quartiles of the time that a forward and a backward pass have taken lately, with no wait for a peer in it.
    COMPUTE_LOW_NS = 23
    COMPUTE_MEDIAN_NS = 24
    COMPUTE_HIGH_NS = 25
    INPUT_SIZE = 26  # the median of those passes, in numbers

    # For a save before a planned stop. The supervisor sets the last two, to the values in planned_stop.py.
    SAVE_POINT = 27  # how many the rank has come to
    SAVE_AT = 28
    ON_SIGTERM = 29

    RESCUE = 30  # the supervisor sets it, to have the rank hand its state over

    LOSS = 31  # the bits of the latest one, as a double; 0 if none has been read

    RUNS_AHEAD = 32  # 1 if the host has mostly queued a whole backward pass before the GPU began it


WIDTH = 8
SIZE = WIDTH * len(Counter)
ACTIVITY_SIZE = WIDTH * (Counter.COMPLETED + 1)
