"""Several launchers, each standing for a node. They share one folder unless a test says otherwise."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from harness import ACCUMULATES, HEALRUN, KILL_AT_10, TORCHRUN, TRAIN, free_port, plug_in, wait_for, write
from healrun.cli.status import status_of
from healrun.record import journal
from healrun.record.report import build_report

SHOW = """
    import json, os
    names = [n for n in os.environ if n.endswith(("RANK", "WORLD_SIZE")) or n in ("ROLE_NAME", "TORCHELASTIC_RUN_ID")]
    with open(f"{os.environ['INTO']}-{os.environ['RANK']}.json", "w") as file:
        json.dump({name: os.environ[name] for name in names}, file)
"""
RESET = "meta l4proto tcp reject with tcp reset"  # a firewall that makes a living node look dead
# Every rank waits at step 10 until the test has done its part.
HELD_AT_10 = """
    def after_step():
        if step == 10 and not Path("go").exists():
            Path(f"held-{rank}").touch()
            while not Path("go").exists():
                time.sleep(0.02)
"""


class Nodes:
    def __init__(self, start, folder):
        self._start, self.folder, self.port, self.jobs = start, folder, free_port(), []

    def add(self, nnodes="2", flags="", conf="", args="", folder=None, script=TRAIN, **options):
        conf = f"is_host={int(not self.jobs)},last_call_timeout=60,{conf}".strip(",")
        flags = (
            f"--nnodes {nnodes} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{self.port} --rdzv-conf {conf} {flags}"
        )
        return self.start(f"--node-rank {len(self.jobs)} {flags} {script} {args}", folder, **options)

    def start(self, words, folder=None, **options):
        name = f"console-{len(self.jobs)}"
        self.jobs.append(self._start(words, folder or self.folder, console=name, **options))
        return self.jobs[-1]

    def train(self, *changes, count=2, **options):
        write(self.folder / "changes.py", *changes)
        return [self.add(**options) for _ in range(count)]

    def journals(self):
        """The story as each node's own journal tells it."""
        paths = sorted(self.folder.glob(".healrun/*/journal-*.jsonl"))
        reports = [build_report(journal.read(path)) for path in paths]
        return [[(a["number"], a["cause"], a["rank"], a["remedies"]) for a in r["attempts"]] for r in reports]


@pytest.fixture
def nodes(start, tmp_path):
    return Nodes(start, tmp_path)


def rank_of(job):
    (rank,) = [process for process in psutil.Process(job.process.pid).children() if str(TRAIN) in process.cmdline()]
    return rank


def all_succeed(jobs):
    return [job.succeeds() for job in jobs][-1]


def test_static_rendezvous_gives_ranks_what_torchrun_gives(start, tmp_path):
    write(tmp_path / "show.py", SHOW)
    for name, launcher in ("theirs", {"launcher": TORCHRUN}), ("ours", {}):
        flags = f"--nnodes 2 --master-port {free_port()} --rdzv-id x"
        jobs = [
            start(f"{flags} --node-rank {n} --nproc-per-node {n + 1} show.py", env={"INTO": name}, **launcher)
            for n in (1, 0)
        ]
        all_succeed(jobs)
    seen = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*-?.json")}
    assert [seen[f"ours-{rank}"] for rank in range(3)] == [seen[f"theirs-{rank}"] for rank in range(3)]


def test_under_static_rendezvous_every_node_tells_one_story(nodes, tmp_path, clean):
    joins_at_the_endpoint = f"""
        def join():
            size, me = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
            dist.init_process_group("gloo", "tcp://127.0.0.1:{nodes.port}", world_size=size, rank=me)
    """
    write(tmp_path / "changes.py", KILL_AT_10, joins_at_the_endpoint)
    job = all_succeed([nodes.start(f"--nnodes 2 --node-rank {n} --master-port {nodes.port} {TRAIN}") for n in (1, 0)])
    assert job.result["weights"] == clean
    assert nodes.journals() == [[(1, "killed", 1, ["resume"]), (2, None, None, [])]] * 2
    assert not (tmp_path / "out" / ".healrun").exists()


@pytest.fixture
def etcd(tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed (Debian: etcd-server)")
    port, peers = free_port(), f"http://127.0.0.1:{free_port()}"
    flags = {"data-dir": tmp_path / "etcd", "enable-v2": "true", "initial-cluster": f"default={peers}"}
    flags |= dict.fromkeys(("listen-client-urls", "advertise-client-urls"), f"http://127.0.0.1:{port}")
    flags |= dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peers)
    env = {**os.environ, "ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else None
    with subprocess.Popen(
        ["etcd", *(f"--{k}={v}" for k, v in flags.items())], stderr=subprocess.DEVNULL, env=env
    ) as server:
        yield port
        server.kill()


def test_etcd_serves_a_job_and_then_another_with_the_same_id(nodes, etcd, tmp_path, clean):
    write(tmp_path / "changes.py", KILL_AT_10)
    flags = f"--nnodes 2 --rdzv-endpoint 127.0.0.1:{etcd} --rdzv-id job --rdzv-backend"
    job = all_succeed([nodes.start(f"{flags} etcd {TRAIN}") for _ in range(2)])
    assert (job.failures, job.result["weights"]) == ([("killed", 1)], clean)
    job = all_succeed([nodes.start(f"{flags} etcd-v2 --no-python true") for _ in range(2)])
    assert [attempt["world_size"] for attempt in job.attempts] == [2]


def test_a_hang_on_another_node_is_named(nodes, clean):
    hangs = "def in_dataset(_):\n if epoch == 2 and rank == 1 and once(): time.sleep(600)"
    job = all_succeed(nodes.train(hangs, flags="--hang-timeout 3"))
    assert job.failures == [("hang", 1)]
    assert "with rank 0 waiting in all_reduce" in job.attempts[0]["summary"]
    assert job.result["weights"] == clean


def test_a_stopped_rank_that_crashes_when_it_is_woken_for_its_stack_is_still_a_hang(nodes):
    stops = """
        def after_step():
            if step == 9 and rank == 1 and once():
                os.kill(os.getpid(), signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSEGV)
    """
    assert all_succeed(nodes.train(stops, flags="--hang-timeout 3")).failures == [("hang", 1)]


def test_a_stall_on_another_node_is_shown_and_then_ended(nodes, tmp_path, clean):
    uploads = """
        def upload():
            Path("stalled").touch()
            time.sleep(600)
        def after_epoch():
            if epoch == 1 and rank == 1 and once():
                upload()
    """
    first, second = nodes.train(uploads, flags="--hang-timeout 0 --stall-timeout 20")
    path = journal.find(first.wait_for_files("stalled").folder, None)
    wait_for(lambda: (status_of(path)["stall"] or {}).get("place", "").endswith("in upload"), "the status")
    status = status_of(path)
    assert ([rank["rate"] for rank in status["ranks"]], status["checkpoint"]["step"]) == ([0, 0], 8)
    job = all_succeed([first, second])
    assert (job.failures[-1], job.result["weights"]) == (("hang", 1), clean)
    assert job.says("rank 1 stalled, with rank 0 waiting") and job.says("in upload")


def test_honest_work_on_one_node_is_no_hang_and_the_other_waits_for_its_last_save(nodes):
    slow = """
        def after_epoch():
            if epoch == 1 and rank == 1:
                while "honest work" not in "".join(path.read_text() for path in Path().glob("console-*")):
                    time.sleep(0.1)
        real_main = main
        def main():
            real_main()
            if rank == 1:
                return Path("done").touch()
            while not Path("done").exists():
                time.sleep(0.1)
            time.sleep(3)
            torch.save(state(), OUT / "final.pt")
    """
    first, second = nodes.train(slow, flags="--hang-timeout 2")
    second.succeeds()
    assert (nodes.folder / "out" / "final.pt").exists()
    assert first.succeeds().failures == []


def test_a_rank_that_is_late_on_another_node_gets_a_longer_timeout(nodes):
    late = """
        import datetime
        def join(): dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=8))
        def after_epoch():
            if epoch == 1 and rank == 1 and once():
                while True: pass
    """
    job = all_succeed(nodes.train(late))
    assert (job.failures, job.remedies) == ([("hang", 1)], [["longer_timeout", "resume"]])


def test_nan_is_traced_to_the_node_where_it_began(nodes, clean):
    bad = "def in_forward(output): return output * float('nan') if step == 9 and rank == 1 and once() else output"
    job = all_succeed(nodes.train(bad))
    assert (job.failures, job.result["weights"]) == ([("non_finite", 1)], clean)


def test_a_shard_that_is_torn_on_one_node_spoils_the_checkpoint_for_all(nodes, clean):
    shards = """
        def save():
            torn = epoch == 2 and rank == 1 and once()
            if torn:
                while not (OUT / "rank0.pt").exists() or Path("saving").exists(): time.sleep(0.02)
            elif rank == 0:
                Path("saving").touch()
            torch.save({**state(), "more": DiesWhenSaved() if torn else None}, OUT / f"rank{rank}.pt")
            if rank == 0:
                os.unlink("saving")
        def load():
            return torch.load(OUT / f"rank{rank}.pt") if (OUT / f"rank{rank}.pt").exists() else None
    """
    job = all_succeed(nodes.train(shards))
    assert job.says("(step 8, checked)")
    assert job.result["weights"] == clean


OWN_DISK = """
    def load():
        return torch.load(args.resume) if os.path.exists(args.resume) else None
"""
MOUNT = 'for it in out .healrun; do mkdir -p $it; mount -t tmpfs none $it; done; exec "$@"'
ON_ITS_OWN_DISK = ["unshare", "-m", "sh", "-c", MOUNT, "-", *HEALRUN]


def apart(nodes, tmp_path, *changes):
    """Nodes that each have a disk of their own under one name."""
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    write(tmp_path / "changes.py", *changes)
    return [nodes.add(launcher=ON_ITS_OWN_DISK) for _ in range(2)]


def test_nodes_that_each_save_to_their_own_disk_resume(nodes, tmp_path, clean):
    job = all_succeed(apart(nodes, tmp_path, KILL_AT_10, "def save(): torch.save(state(), OUT / 'last.pt')"))
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)


def test_a_checkpoint_that_one_node_cannot_read_stops_the_job(nodes, tmp_path):
    for job in apart(nodes, tmp_path, KILL_AT_10, OWN_DISK):
        assert job.fails().says("cannot read out/epoch_1.pt")
        assert job.says("next: save checkpoints to a file system that all nodes share")


def test_a_spare_takes_the_place_of_the_node_that_leads_and_hosts_the_endpoint(nodes, tmp_path, clean):
    first, second = nodes.train(HELD_AT_10)
    first.wait_for_files("held-0", "held-1").wait_until_all_know_of("epoch_1.pt")
    spare = nodes.add()
    wait_for(lambda: spare.says("joining job"), "the spare")
    first.end()
    (tmp_path / "go").touch()
    job = all_succeed([spare, second])
    assert (job.failures, job.remedies) == ([("killed", 0)], [["replace_node", "resume"]])
    assert (job.result["world_size"], job.result["weights"]) == (2, clean)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_spare_carries_on_the_wandb_run_of_the_node_that_it_replaces(nodes, tmp_path, lost):
    wandb = """
        import os, types
        def init(id=None, resume=None):
            return types.SimpleNamespace(id=id or os.getpid())
    """
    notes_its_run = """
        import wandb
        with open(f"runs-{os.environ['RANK']}", "a") as file:
            print(wandb.init().id, file=file)
    """
    write(tmp_path / "wandb.py", wandb)
    env = {"PYTHONPATH": str(tmp_path)}
    first, second = nodes.train(HELD_AT_10, notes_its_run, env=env)
    first.wait_for_files("held-0", "held-1").wait_until_all_know_of("epoch_1.pt")
    spare = nodes.add(env=env)
    wait_for(lambda: spare.says("joining job"), "the spare")
    [first, second][lost].end()
    (tmp_path / "go").touch()
    all_succeed([spare, [second, first][lost]])
    before, after = (tmp_path / f"runs-{lost}").read_text().split()
    assert before == after


def test_the_job_shrinks_and_grows_again_at_a_checkpoint(nodes, tmp_path):
    paced = """
        def after_step():
            if step == 10 and not Path("go").exists():
                Path(f"held-{rank}").touch()
                time.sleep(600)
            if dist.get_world_size() == 1:
                Path("alone").touch()
                time.sleep(0.3)
            elif step > 10 and Path("alone").exists():
                args.epochs = 0
                Path("result.json").write_text(json.dumps({"batch": loader.batch_size * args.accum_steps}))
                dist.barrier()
                os._exit(0)
    """
    options = {"nnodes": "1:2", "args": "--batch-size 8 --epochs 500"}
    first, second = nodes.train(ACCUMULATES, paced, **options)
    first.wait_for_files("held-0", "held-1").wait_until_all_know_of("epoch_1.pt")
    (tmp_path / "go").touch()
    first.end()
    second.wait_for_files("alone")
    # As Kubernetes would: the first node comes back, with a new and empty store at the endpoint.
    nodes.jobs.clear()
    job = all_succeed([nodes.add(**options), second])
    assert job.remedies == [
        ["fewer_ranks", "keep_global_batch", "resume"],
        ["more_ranks", "keep_global_batch", "resume"],
    ]
    assert job.result == {"batch": 8}
    grown_at = job.attempts[1]["step"]
    assert job.attempts[2]["resumed_from"].endswith(f"epoch_{grown_at // 4 - 1}.pt")


def test_a_node_that_is_blamed_again_and_again_is_left_out(nodes, clean):
    flaky = "def after_step():\n if 'BAD' in os.environ and step > 4: die()"
    # The node that is left out hosts the endpoint, so it is likely to be the leader, which must still judge hangs.
    hangs = "def in_dataset(_):\n if epoch == 2 and rank == 1 and once(): time.sleep(600)"
    write(nodes.folder / "changes.py", flaky, hangs)
    jobs = [nodes.add(env={"BAD": "1"}, flags="--hang-timeout 3"), nodes.add(flags="--hang-timeout 3")]
    wait_for(lambda: jobs[0].says("starting"), "the start")
    job = all_succeed([*jobs, nodes.add(flags="--hang-timeout 3")])
    assert job.remedies == [["resume"], ["resume"], ["exclude_node", "replace_node", "resume"], ["resume"]]
    assert job.result["weights"] == clean


def test_a_bad_gpu_is_replaced_on_its_own_node_only(nodes, gpus, tmp_path, clean):
    write(
        tmp_path / "changes.py",
        HELD_AT_10,
        "Path(f'saw-{os.environ[\"RANK\"]}').write_text(os.environ['CUDA_VISIBLE_DEVICES'])",
    )
    healthy = {
        **gpus(2),
        "FAKE_NVML_STATE": str(write(tmp_path / "healthy", "count 2\n")),
        "XDG_STATE_HOME": str(tmp_path / "a"),
    }
    jobs = [nodes.add(env=healthy), nodes.add(env=gpus(2))]
    jobs[0].wait_for_files("held-0", "held-1")
    gpus(2, "lost 0")
    wait_for(lambda: jobs[0].says("exclude_gpu"), "the remedy")
    (tmp_path / "go").touch()
    job = all_succeed(jobs)
    assert (job.failures, job.result["weights"]) == ([("gpu_fault", 1)], clean)
    assert (tmp_path / "saw-0").read_text() == "0,1"
    assert (tmp_path / "saw-1").read_text() == "GPU-00000001-0000-0000-0000-000000000000"


def test_strict_notices_an_edit_on_another_nodes_own_disk(nodes, tmp_path):
    imports = "sys.path.insert(0, '.')\nimport helper"
    for name in "ab":
        write(tmp_path / name / "changes.py", HELD_AT_10, imports)
        write(tmp_path / name / "helper.py", "RATE = 1")
    first, second = (nodes.add(flags="--strict", folder=tmp_path / name) for name in "ab")
    second.wait_for_files("held-1")
    write(tmp_path / "b" / "helper.py", "RATE = 2")
    rank_of(second).kill()
    assert first.fails().says("helper.py changed since the job began")
    second.fails()


def test_no_survivor_is_stopped_before_those_of_every_node_have_been_inspected(nodes, tmp_path):
    # The plug-in is loaded into each supervisor. The slow node's look ends long after the others'.
    looks = """
        import os, pathlib, time, psutil
        from healrun.node.monitor import AttemptMonitor
        def inspect(self, why):
            if not why.cause:
                return
            time.sleep(3 * int(os.environ["SLOW"]))
            pids = [int(path.read_text()) for path in pathlib.Path().glob("pid-[01]")]
            alive = [psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids]
            pathlib.Path(f"alive-{self._ranks.probes.first_rank}").write_text(str(alive))
        AttemptMonitor.inspect = inspect
        policy = lambda *_: ()
    """
    env = plug_in(tmp_path / "site", "looks", looks)
    fails = """
        def after_step():
            if step == 6 and once(rank):
                Path(f"pid-{rank}").write_text(str(os.getpid()))
                dist.barrier()
                die() if last_rank() else time.sleep(600)
    """
    write(tmp_path / "changes.py", fails)
    all_succeed([nodes.add("3", args="--batch-size 4", env={**env, "SLOW": slow}) for slow in "010"])
    assert [(tmp_path / f"alive-{rank}").read_text() for rank in (0, 1)] == ["[True, True]"] * 2


def test_a_signal_to_one_node_gives_every_rank_its_grace_and_the_rest_go_on(nodes, tmp_path):
    notes_the_signal = "signal.signal(signal.SIGTERM, lambda *_: (Path(f'term-{rank}').touch(), os._exit(1)))"
    first, second = nodes.train(HELD_AT_10, ACCUMULATES, notes_the_signal, nnodes="1:2", args="--batch-size 8")
    first.wait_for_files("held-0", "held-1").process.terminate()
    first.exits(143).wait_for_files("term-0", "term-1")
    (tmp_path / "go").touch()
    assert second.succeeds().failures == [("preempted", 0)]


def test_ctrl_c_on_one_node_stops_them_all(nodes):
    first, second = nodes.train(HELD_AT_10)
    second.wait_for_files("held-0", "held-1").process.send_signal(signal.SIGINT)
    assert first.exits(130).says("last good checkpoint: out/epoch_1.pt")
    second.exits(130)


def test_too_few_nodes_wait_for_a_replacement_and_then_stop(nodes):
    first, second = nodes.train(HELD_AT_10, conf="join_timeout=20")  # it also bounds the start, with its imports
    first.wait_for_files("held-0", "held-1").wait_until_all_know_of("epoch_1.pt")
    second.end()
    assert first.fails().says("after 20 s, the job needs 2 nodes and has 1")
    assert first.says("last good checkpoint: out/epoch_1.pt")


WRITES_ON_WAKING = """
    def after_step():
        if step != 10 or Path("go").exists():
            return
        if rank == 0 and once():
            Path("result").touch()
            writes = [lambda: torch.save(state(), "late.pt"), lambda: os.rename("result", "late.moved")]
            write = writes[not os.fork()]
            Path("held-0").touch()
            while not Path("woken").exists():
                time.sleep(0.02)
            write()
        Path(f"held-{rank}").touch()
        while not Path("go").exists():
            time.sleep(0.02)
"""


def test_a_frozen_node_that_wakes_up_neither_trains_nor_writes(nodes, tmp_path):
    options = {"nnodes": "1:2", "args": "--batch-size 8", "conf": "keep_alive_interval=2"}
    first, second = nodes.train(WRITES_ON_WAKING, ACCUMULATES, **options)
    first.wait_for_files("held-0", "held-1")
    frozen = first.processes()
    for process in frozen:
        process.suspend()
    wait_for(lambda: second.says("fewer_ranks"), "the shrink")
    (tmp_path / "woken").touch()
    for process in frozen:
        process.resume()
    wait_for(lambda: first.says("joining job"), "the first node's return")
    (tmp_path / "go").touch()
    job = all_succeed([first, second])
    assert (job.failures[0], job.attempts[1]["world_size"]) == (("network", 0), 1)
    assert not first.says("no spare node can stand in")
    assert list(tmp_path.glob("late.*")) == []


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--node-rank 1 --master-addr {nowhere}", "has a name that does not resolve"),
        ("--node-rank 1", "refuses the connection"),
        ("--node-rank 0", "1 of 2 nodes came"),
    ],
)
def test_a_rendezvous_that_cannot_form_says_why(nodes, flags, words):
    flags = flags.format(nowhere="no" * 40)  # too long for a name, so that no resolver is asked
    job = nodes.start(f"--nnodes 2 --master-port {nodes.port} --rdzv-conf timeout=3 {flags} --no-python true")
    assert job.fails().says(words)
    assert job.report["outcome"] == "failed"


def test_nodes_meet_at_a_store_in_a_file(nodes):
    flags = "--nnodes 2 --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint store --local-addr 127.0.0.1"
    assert all_succeed([nodes.start(f"{flags} --no-python true") for _ in range(2)]).attempts[0]["world_size"] == 2


def test_nodes_with_different_ids_say_so(nodes):
    jobs = [nodes.add(flags=f"--rdzv-id {name}", script="--no-python true") for name in ("one", "other")]
    wait_for(lambda: any(job.says("came to the endpoint, and this one has") for job in jobs), "the hint")


def test_a_node_with_another_command_is_turned_away_and_the_job_waits_for_the_right_one(nodes):
    first = nodes.add(script="--no-python true")
    wait_for(lambda: any(c.laddr.port == nodes.port for p in first.processes() for c in listening(p)), "the endpoint")
    wrong = nodes.add(script="--no-python false")
    assert wrong.exits(2).says("different commands")
    nodes.jobs.pop()
    assert all_succeed([nodes.add(script="--no-python true", args="--more"), first]).says("has --more where")


def listening(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


class Network:
    """Namespaces of our own, joined by a bridge in one more."""

    def __init__(self, count):
        self._holders = [subprocess.Popen(["unshare", "-n", "sleep", "infinity"]) for _ in range(count + 1)]
        mine = os.readlink("/proc/self/ns/net")
        wait_for(lambda: all(os.readlink(f"/proc/{h.pid}/ns/net") != mine for h in self._holders), "the namespaces")
        self.run(count, "ip link add hub type bridge; ip link set hub up")
        for n, holder in enumerate(self._holders[:-1]):
            self.run(
                count, f"ip link add v{n} type veth peer name eth0 netns {holder.pid}; ip link set v{n} master hub up"
            )
            self.run(n, f"ip link set lo up; ip addr add 10.9.0.{n + 1}/24 dev eth0; ip link set eth0 up")

    def enter(self, node):
        return ["nsenter", f"--net=/proc/{self._holders[node].pid}/ns/net"]

    def run(self, node, commands):
        subprocess.run([*self.enter(node), "sh", "-ec", f"PATH=$PATH:/usr/sbin; {commands}"], check=True)

    def cut_off(self, node, verdict):
        chain = "{ type filter hook input priority 0; }"
        self.run(
            node, f"nft add table inet t; nft 'add chain inet t c {chain}'; nft add rule inet t c iif eth0 {verdict}"
        )

    def close(self):
        for holder in self._holders:
            holder.kill()
            holder.wait()


@pytest.fixture
def network():
    able = subprocess.run(
        ["unshare", "-n", "sh", "-c", "PATH=$PATH:/usr/sbin; ip link && nft add table inet t"], capture_output=True
    )
    if able.returncode:
        pytest.skip("needs network namespaces, iproute2 and nftables")
    network = Network(3)
    yield network
    network.close()


def split(start, network, tmp_path, count, shared):
    """A job that is held at step 10. Each rank that trains on from there leaves its node's mark."""
    marks = f"""
        def after_step():
            if step == 10 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                Path(f"{tmp_path}/held-{{rank}}").touch()
                time.sleep(600)
            if step > 10:
                Path(f"{tmp_path}/trained-{{os.environ['NODE']}}").touch()
        def save():
            if rank == 0 or {not shared}:
                torch.save(state(), OUT / f"epoch_{{epoch}}.pt")
    """
    flags = f"--nnodes 1:{count} --rdzv-backend c10d --rdzv-endpoint 10.9.0.1 --rdzv-conf keep_alive_interval=2"
    jobs = []
    for n in range(count):
        write(tmp_path / "changes.py", marks)
        launcher = [*network.enter(n), *(HEALRUN if shared else ON_ITS_OWN_DISK)]
        env = {"NODE": str(n), "GLOO_SOCKET_IFNAME": "eth0"}
        words = f"{flags},join_timeout=120 --node-rank {n} {TRAIN}"
        jobs.append(start(words, console=f"console-{n}", launcher=launcher, env=env))
    wait_for(lambda: len(list(tmp_path.glob("held-*"))) == count, "step 10")
    return jobs


def trained(tmp_path):
    return sorted(path.name[-1] for path in tmp_path.glob("trained-*"))


@pytest.mark.parametrize("verdict", ["drop", RESET], ids=["silence", "refusal"])
def test_of_two_halves_that_share_a_disk_one_trains(start, network, tmp_path, verdict):
    jobs = split(start, network, tmp_path, 2, shared=True)
    network.cut_off(0, verdict)
    network.cut_off(1, verdict)
    wait_for(lambda: any(job.process.poll() == 0 for job in jobs), "a side's success")
    (winner,) = trained(tmp_path)
    wait_for(lambda: jobs[1 - int(winner)].says("the job goes on without this node"), "the other side to give way")
    assert trained(tmp_path) == [winner]


def test_a_half_that_wakes_after_the_job_has_ended_still_gives_way(start, network, tmp_path):
    sleeper, other = split(start, network, tmp_path, 2, shared=True)
    asleep = sleeper.processes()
    for process in asleep:
        process.suspend()
    network.cut_off(0, RESET)
    other.succeeds()
    for process in asleep:
        process.resume()
    wait_for(lambda: sleeper.says("on the side of") or sleeper.says("majority") or "0" in trained(tmp_path), "a word")
    assert sleeper.says("the job goes on without this node")
    assert trained(tmp_path) == ["1"]


def test_with_no_shared_disk_only_a_majority_trains(start, network, tmp_path):
    jobs = split(start, network, tmp_path, 3, shared=False)
    network.cut_off(0, "drop")
    all_succeed(jobs[1:])
    wait_for(lambda: jobs[0].says("this side has no majority"), "the minority to hold back")
    assert trained(tmp_path) == ["1", "2"]


def test_two_halves_with_no_shared_disk_wait_until_the_network_is_back(start, network, tmp_path):
    jobs = split(start, network, tmp_path, 2, shared=False)
    network.cut_off(0, "drop")
    wait_for(lambda: all(job.says("this side has no majority") for job in jobs), "both sides to hold back")
    assert trained(tmp_path) == []
    network.run(0, "nft flush ruleset")
    assert (all_succeed(jobs).result["world_size"], trained(tmp_path)) == (2, ["0", "1"])


def test_a_node_that_gives_the_address_of_the_wrong_interface_is_named(start, network):
    network.run(0, "ip addr add 10.8.0.1/32 dev lo")
    flags = "--nnodes 2 --master-addr 10.9.0.1 --node-rank {} --no-python true"
    start(f"--local-addr 10.8.0.1 {flags.format(0)}", console="first", launcher=[*network.enter(0), *HEALRUN])
    second = start(flags.format(1), launcher=[*network.enter(1), *HEALRUN])
    wait_for(lambda: "gives its address as 10.8.0.1, which cannot be reached" in second.console, "the hint")
