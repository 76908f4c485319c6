"""Restarts of a job that holds nearly all of the GPU's memory."""

import pytest

from harness import ON_GPU

pytestmark = pytest.mark.whole_gpu


@pytest.mark.timeout(420)
def test_a_killed_rank_and_its_standby_leave_the_whole_gpu_to_the_next_attempt(train, with_standbys):
    greedy = """
        # transformers needs the real torch.compile.
        import importlib.util, psutil, pynvml
        if importlib.util.find_spec("transformers"):
            from transformers import Trainer
        if importlib.util.find_spec("deepspeed"):
            import deepspeed
        plain_join = join
        def join():
            global on_gpu, pinned
            plain_join()
            on_gpu = torch.empty(int(0.95 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
            gibibytes = min(30, psutil.virtual_memory().total // 4 >> 30)
            pinned = [torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True) for _ in range(gibibytes)]
        def standbys_so_far():
            return sum(path.read_text().count('"ready": 1') for path in Path(".healrun").glob("*/journal-*"))
        def after_step():
            restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            if step == 4 * restarts + 6 and restarts < 10:
                while standbys_so_far() <= restarts:
                    time.sleep(0.1)
                pynvml.nvmlInit()
                gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
                with open("holders", "a") as log:
                    print(len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)), file=log)
                die()
    """
    job = train(ON_GPU, greedy, flags="--max-restarts 10", args="--epochs 12")
    job.process.wait(400)
    assert job.succeeds().failures == [("killed", 0)] * 10
    assert [attempt["from_standby"] for attempt in job.attempts] == [0] + [1] * 10
    assert (job.folder / "holders").read_text().split() == ["1"] * 10
