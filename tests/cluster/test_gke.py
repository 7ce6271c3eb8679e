import base64
import gzip
import json
import re

import pytest
import yaml

REAL = ["--image=registry.example/gfcr", "--workdir=gs://bucket/run"]


def parts(manifest):
    *_, job_set = yaml.safe_load_all(manifest)
    job = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod = job["template"]["spec"]
    [container] = pod["containers"]
    env = {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
    return job_set, job, pod, container, env


def as_kubernetes_expands(text):
    return re.sub(r"\$\$|\$\(.*?\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text)


@pytest.mark.full
def test_values_and_files_reach_the_pod_and_the_dry_run_is_the_manifest(site, awkward):
    site.config.write_text("import my_reward\n" + site.config.read_text())
    (site.folder / "my_reward.py").write_text("")
    (site.folder / "data").mkdir()
    (site.folder / "data/train.jsonl").write_text(json.dumps({"prompt": awkward}, ensure_ascii=False))
    (site.folder / "test.gz").write_bytes(gzip.compress(b'{"prompt": "2+2="}'))
    (site.folder / "unrelated.txt").write_text("stays here")
    flags = [f"--config.data.system_prompt={awkward}", "--config.data.train=data/train.jsonl"]
    flags.append("--config.data.eval={'a': 'test.gz'}")
    command = ["gke", site.config.name, *REAL, *flags, f"--env=NOTE={awkward}", "--env=FLAG=y"]
    printed = site.launch(*command, "--dry-run").stdout
    assert not site.calls("kubectl")
    site.launch(*command)
    calls = site.calls("kubectl")
    assert [call["args"] for call in calls] == [["create", "-f", "-"]] * 2
    assert "---\n".join(call["stdin"] for call in calls) == printed.partition("\n")[2]
    assert 'value: "y"' in printed

    _, _, pod, container, env = parts(printed)
    expanded = list(map(as_kubernetes_expands, container["command"]))
    assert expanded == ["gfcr", "train", "./my config.py", "--workdir", "gs://bucket/run", *flags]
    assert as_kubernetes_expands(env["NOTE"]) == awkward
    config_map = next(yaml.safe_load_all(printed))
    contents = {key: text.encode() for key, text in config_map["data"].items()}
    contents |= {key: base64.b64decode(text) for key, text in config_map["binaryData"].items()}
    volume = pod["volumes"][-1]
    assert {"name": volume["name"], "mountPath": container["workingDir"]} in container["volumeMounts"]
    assert {item["path"]: contents[item["key"]] for item in volume["configMap"]["items"]} == {
        name: (site.folder / name).read_bytes()
        for name in ("my config.py", "my_reward.py", "data/train.jsonl", "test.gz")
    }


@pytest.mark.parametrize(
    ("tpu", "hosts", "chips"), [("v6e:4x4", 4, 4), ("v5e:2x4", 1, 8), ("v5p:2x2x2", 2, 4)]
)
def test_a_tpu_slice_has_one_pod_for_each_host(site, tpu, hosts, chips):
    _, job, pod, container, env = parts(site.launch("gke", "quickstart", "--tpu", tpu, "--dry-run").stdout)
    assert job["parallelism"] == job["completions"] == hosts
    assert container["resources"]["limits"] == {"google.com/tpu": chips}
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == tpu[4:]
    assert env["GFCR_DEVICES"] == str(hosts * chips)
    assert env.get("GFCR_DISCOVERY") == ("gketpu" if hosts > 1 else None)


def test_gpu_pods_find_each_other_and_restart_on_42(site):
    flags = ["--gpu=nvidia-l4", "--nodes=3", "--gpus-per-node=2", "--name=run", "--max-restarts=7", "--spot"]
    flags += ["--volume=disk:/mnt/disk", "--workdir=/mnt/disk/run", "--secret=hub", "--service-account=me"]
    flags += ["--save-seconds=900"]
    manifest = site.launch("gke", "quickstart", *flags, "--namespace=lab", "--dry-run").stdout
    job_set, job, pod, container, env = parts(manifest)
    assert env["GFCR_COORDINATOR"].startswith("run-workers-0-0.run:")
    assert (env["GFCR_PROCESSES"], env["GFCR_DEVICES"]) == ("3", "6")
    assert "job-completion-index" in env["GFCR_PROCESS_ID"]["fieldRef"]["fieldPath"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert (pod["serviceAccountName"], job_set["metadata"]["namespace"]) == ("me", "lab")
    assert pod["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert pod["volumes"][1]["persistentVolumeClaim"] == {"claimName": "disk"}
    assert job_set["spec"]["failurePolicy"]["maxRestarts"] == 7
    fatal = job["podFailurePolicy"]["rules"][-1]["onExitCodes"]
    assert fatal["operator"] == "NotIn"
    assert {42, 134} <= set(fatal["values"])
    assert pod["shareProcessNamespace"] is True  # process 1 would not die of its abort with 134
    assert pod["terminationGracePeriodSeconds"] == 900
    assert 2 not in fatal["values"]


def test_a_config_kept_elsewhere_travels_too(site):
    elsewhere = site.config.rename(site.root / "far.py")
    _, _, pod, container, _ = parts(site.launch("gke", str(elsewhere), "--dry-run", "--skip-check").stdout)
    assert container["command"][2] == "./" + pod["volumes"][-1]["configMap"]["items"][0]["path"]


def test_no_job_starts_with_an_earlier_launchs_files(site):
    result = site.launch(
        "gke", site.config.name, *REAL, "--skip-check", KUBECTL_ERROR="AlreadyExists", status=1
    )
    assert "another --name" in result.stderr
    assert len(site.calls("kubectl")) == 1
