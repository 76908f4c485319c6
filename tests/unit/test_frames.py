"""The probe reads the script's variables without changing what the script sees or keeps."""

import weakref

from healrun.probe.runtime import frames


class Big:
    pass


def read(name):
    return frames.variables(frames.running(), name.__eq__)


def test_a_look_at_a_frame_keeps_none_of_its_values_alive():
    def script(epoch):
        activations = Big()
        alive = weakref.ref(activations)
        seen = read("epoch")
        del activations
        return seen, alive()

    assert script(3) == ({"epoch": 3}, None)


def test_a_dictionary_that_the_script_took_from_locals_is_left_alone():
    def script(lr):
        config = locals()
        epoch = 3
        read("epoch")
        return config, epoch

    assert script(0.1) == ({"lr": 0.1}, 3)


def test_vars_of_an_object_is_not_taken_for_the_frames_own():
    def script(epoch):
        return vars(Big()), read("epoch")

    assert script(3) == ({}, {"epoch": 3})


def test_no_code_of_the_scripts_objects_is_run():
    class Touchy:
        def __init__(self):
            self.best = 0.5

        def __getattribute__(self, name):
            raise AssertionError(name)

    def script(saver):
        return read("best")

    assert script(Touchy()) == {"saver.best": 0.5}


def test_a_line_is_known_to_be_in_a_loop():
    assert frames.loops_around(frames.running()[:1]) == 0
    for _ in range(1):
        assert frames.loops_around(frames.running()[:1]) == 1


def test_the_rest_of_a_loop_is_told_to_be_work_or_not():
    def look():
        running = frames.running()[1:2]
        return frames.end_their_loops(running), frames.loop_variables(running)

    for _rate, _decay in [(1, 2)]:
        before_work = look()
        before_a_print = look()
        print(before_work)
    assert (before_work, before_a_print[0]) == ((False, {"_rate", "_decay"}), True)


def test_a_comprehension_is_a_loop_only_around_what_it_repeats():
    def in_a_loop(*_):
        running = frames.running()[1:2]
        return [(frames.loops_around(running) > 0, frames.loop_variables(running))]

    assert in_a_loop([-size for size in (1, 2)], {size: -size for size in (1, 2)}) == [(False, set())]
    assert [inside for inside, _ in in_a_loop()] == [False]
    assert [in_a_loop() for _seed in (1,)] == [[(True, {"_seed"})]]
