"""Real processes. Each runs the test's code while it loads the config, in place of training."""

import re
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest

PREAMBLE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
if "GFCR_PROCESS_ID" in os.environ:
    rank = int(os.environ["GFCR_PROCESS_ID"])
    def report(value):
        with open(os.environ["SITE"] + "/worker.jsonl", "a") as file:
            file.write(json.dumps(value) + "\\n")
"""


def workers_run(site, code):
    code = textwrap.indent(textwrap.dedent(code) + "\nsys.exit()\n", "    ")
    site.config.write_text(PREAMBLE + code + site.config.read_text())
    return "local", site.config.name, "--skip-check"


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_two_processes_sum_over_loopback_alone(site):
    command = workers_run(
        site,
        f"""
        from gfcr_jax import cluster
        cluster.initialize()
        cluster.initialize("cpu", 4)
        import jax, numpy as np
        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.full(2, rank + 1))
        ss = {shutil.which("ss")!r}
        lines = subprocess.check_output([ss, "-Hltunp"], text=True).splitlines() if ss else []
        ours = [line.split()[4] for line in lines if f"pid={{os.getpid()}}," in line]
        report([int(total.addressable_data(0).item()), ours])
        """,
    )
    site.launch(*command, "--processes=2", "--devices-per-process=2")
    assert [total for total, _ in site.calls("worker")] == [6, 6]
    for _, addresses in site.calls("worker"):
        assert addresses or not shutil.which("ss")
        assert all(re.match(r"(\[::ffff:)?127\.0\.0\.1\b", address) for address in addresses), addresses


@pytest.mark.full
def test_values_arrive_unchanged_and_the_dry_run_is_the_same_command(site, awkward):
    command = workers_run(site, "report([rank, sys.argv[1:], os.environ['NOTE']])")
    flags = [f"--config.data.system_prompt={awkward}", f"--env=NOTE={awkward}", "--workdir=a b"]
    site.launch(*command, *flags)
    script = site.launch(*command, *flags, "--dry-run").stdout
    arguments = ["train", str(site.config), "--workdir", str(site.folder / "a b"), flags[0]]
    expected = [[0, arguments, awkward], [1, arguments, awkward]]
    assert sorted(site.calls("worker")) == expected
    subprocess.run(["bash", "-c", script], env=site.env, cwd=site.folder, check=True)
    assert sorted(site.calls("worker")[2:]) == expected


def test_each_process_gets_its_own_gpus(site):
    lines = site.launch(
        "local", "quickstart", "--platform=rocm", "--devices-per-process=2", "--dry-run"
    ).stdout
    assert re.findall(r"JAX_LOCAL_DEVICE_IDS=(\S+)", lines) == ["0,1", "2,3"]


@pytest.mark.full
def test_a_failure_ends_the_others_and_their_children(site, monkeypatch):
    from gfcr_jax.cli import main

    command = workers_run(
        site,
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        report([os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid])
        while Path(os.environ["SITE"], "worker.jsonl").read_text().count("\\n") < 2:
            time.sleep(0.01)
        sys.exit(3) if rank else time.sleep(60)
        """,
    )
    monkeypatch.chdir(site.folder)
    monkeypatch.setattr("gfcr_jax.cluster._processes._AFTER_FAILURE_SECONDS", 0.1)
    with pytest.raises(SystemExit, match="3"):
        main(["launch", *command, *(f"--env={k}={v}" for k, v in site.env.items())])
    site.wait_for(lambda: not any(is_running(pid) for pids in site.calls("worker") for pid in pids))


@pytest.mark.full
def test_exit_42_restarts_a_bounded_number_of_times(site):
    site.launch(*workers_run(site, "report(rank); sys.exit(42)"), "--max-restarts=1", status=42)
    assert sorted(site.calls("worker")) == [0, 0, 1, 1]


@pytest.mark.full
def test_processes_that_do_not_save_in_time_are_killed(site):
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN); report(rank); time.sleep(60)"
    launcher = site.start(*workers_run(site, code), "--save-seconds=1")
    site.wait_for(lambda: len(site.calls("worker")) == 2)
    launcher.terminate()
    assert launcher.wait(20) == 137


@pytest.mark.full
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 42), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_reaches_every_process_and_nothing_restarts(site, number, status):
    code = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)); report(os.getpid()); time.sleep(60)"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    launcher = site.start(*workers_run(site, code))
    signal.signal(signal.SIGINT, previous)
    site.wait_for(lambda: len(site.calls("worker")) == 2)
    launcher.send_signal(number)
    assert launcher.wait(20) == status
    site.wait_for(lambda: not any(map(is_running, site.calls("worker"))))
    assert len(site.calls("worker")) == 2
