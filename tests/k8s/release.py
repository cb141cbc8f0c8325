"""The chart's release in the lab, driven as a user would."""

import json
import subprocess
from pathlib import Path

from tests.support.cluster import wait_for

ROOT, LAB = Path(__file__).parents[2], Path(__file__).parent / "lab"
CHART = ROOT / "helm" / "disagg"
INSIDE = "bash", "-c", f'. {LAB}/env.sh; exec ip netns exec $NS "$@"', "-"
IMAGE, RELEASED_IMAGE, KEY = "localhost/disagg:1", "localhost/released:1", "key"
NAME = "r" * 53  # the longest that Helm allows
_WAIT = "--wait", "--timeout", "8m"


def inside(*command):
    done = subprocess.run([*INSIDE, *map(str, command)], capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def get(*what):
    return json.loads(inside("kubectl", "get", *what, "--output", "json"))


def pods(component):
    found = get("pods", "--selector", f"app.kubernetes.io/component={component}")["items"]
    return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"])


def kill(pod_name):
    """End a Pod's container with no warning. Nothing inside a container can do that to its first process."""
    (status,) = get("pod", pod_name)["status"]["containerStatuses"]
    command = 'ctr --address "$S/containerd.sock" --namespace k8s.io tasks kill --signal SIGKILL "$1"'
    inside("bash", "-c", command, "-", status["containerID"].partition("://")[2])


def settle(**counts):
    """Until there are just so many Pods of each component, all ready."""

    def is_ready(pod):
        return all(each["ready"] for each in pod["status"].get("containerStatuses", [{"ready": False}]))

    wait_for(lambda: all(list(map(is_ready, pods(name))) == [True] * n for name, n in counts.items()), 400, pause=2)


class Release:
    def __init__(self, values, folder):
        self.chart, self._values = CHART, folder / "values.json"
        self._values.write_text(json.dumps(values))

    def _helm(self, verb, settings, *flags, name=NAME):
        sets = [word for setting in settings for word in ("--set", setting)]
        return inside("helm", verb, name, self.chart, "--values", self._values, *sets, *flags)

    def install(self, *settings):
        """Gives the notes."""
        return self._helm("install", settings, *_WAIT).partition("NOTES:\n")[2]

    def upgrade(self, *settings):
        self._helm("upgrade", settings, *_WAIT)

    def render(self, template, *settings):
        return self._helm("template", settings, "--show-only", f"templates/{template}")

    def preview(self, name, *settings):
        """What a release of another name would be, in this cluster."""
        return self._helm("template", settings, "--dry-run=server", name=name)

    def roll_back(self, *revision):
        inside("helm", "rollback", NAME, *revision, *_WAIT)

    def uninstall(self):
        inside("helm", "uninstall", NAME, "--ignore-not-found")
        inside("kubectl", "delete", "pods", "--all", "--grace-period", 1)

    @property
    def url(self):
        return f"http://{get('service', NAME)['spec']['clusterIP']}:8000"

    def workers(self):
        return json.loads(inside("curl", "--fail", "--silent", "--oauth2-bearer", KEY, f"{self.url}/cluster"))[
            "workers"
        ]
