"""Runs a real harness, headless, with what `forerun connect` prints; and scripts the model that it talks to."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.agents import TEMPLATE, call, thought
from tests.support.scripted import scripted_engine
from tests.support.servers import running, wait_until

KEY = "the-users-key"
# A name as the Hub's are, with a slash and a colon, to which harnesses give meanings of their own.
MODEL = "org/model:Q4_K_M"
SUMMARY = "Summary: the long files were read, and a.txt is still to edit."
_PATCH = "apply_patch <<'E'\n*** Begin Patch\n*** Update File: a.txt\n@@\n-hello old\n+hello new\n*** End Patch\nE"

CONFIG_PATHS = {
    "pi": ".pi/agent/models.json",
    "opencode": ".config/opencode/opencode.json",
    "codex": ".codex/config.toml",
    "aider": ".aider.conf.yml",
}
# Further flags go in the braces.
HEADLESS = {
    "pi": "{} -p",
    "opencode": "run {}",
    "codex": "exec {} --skip-git-repo-check -s workspace-write",
    "aider": "{} --yes-always --no-git --no-analytics --no-check-update --no-show-release-notes --no-pretty --message",
}
READ = {
    "pi": lambda path: call("read", path=path),
    "opencode": lambda path: call("read", filePath=path),
    "codex": lambda path: call("exec_command", cmd=f"cat {path}"),
}
EDIT = {
    "pi": call("edit", path="a.txt", edits=[{"oldText": "hello old", "newText": "hello new"}]),
    "opencode": call("edit", filePath="a.txt", oldString="hello old", newString="hello new"),
    "codex": call("exec_command", cmd=_PATCH),
}


def read_edit_finish(harness):
    return [thought("First look.") + READ[harness]("a.txt"), thought("Now change it.") + EDIT[harness], "All done."]


class Workspace:
    """A home folder and a project, both new."""

    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.project.mkdir()
        self.file = self.project / "a.txt"
        self.file.write_text("hello old\n")
        offline = {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "OPENCODE_DISABLE_MODELS_FETCH": "1"}
        offline["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "FORERUN_API_KEY": KEY, **offline}

    def connect(self, harness, server, *flags, extra=""):
        """Do what the command's output says. `extra` is added to the configuration."""
        line = [sys.executable, "-m", "server.cli.main", "connect", harness, "--url", server.url, *flags]
        printed = subprocess.run(line, env=self.env, capture_output=True, text=True, check=True)
        companions = re.findall(r"Also merge this into (?:~/)?(.+):\n(.+)", printed.stderr)
        if harness == "codex":
            extra += "\n[analytics]\nenabled = false\n"
        for path, text in [(CONFIG_PATHS[harness], printed.stdout + extra), *companions]:
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(text)
        self.command, self.headless = re.search("Then run: (.+)", printed.stderr)[1], HEADLESS[harness]

    def run(self, task, until=lambda: False, timeout=280, flags=""):
        """Everything that it printed. Exit codes say little: some are 0 after a failure, and 1 after a recovery."""
        line = ["sh", "-c", f'exec env {self.command} {self.headless.format(flags)} "$1"', "sh", task]
        log_path = self.home / "output.log"
        with log_path.open("w") as log:
            # With an open stdin, all three wait for it.
            child = subprocess.Popen(
                line, cwd=self.project, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            wait_until(lambda: child.poll() is not None or until(), "the harness", timeout)
        finally:
            child.kill()
            child.wait()
            print(log_path.read_text())
        return log_path.read_text()


@dataclass(frozen=True)
class Turn:
    prompt: str
    tokens: int
    reused: int


@contextmanager
def scripted_agent(vocabulary, replies, *, context=32768, first_token_seconds=0, **settings):
    """A server whose model gives `replies` in order, and SUMMARY to a request with no tools: a title or a compaction.

    Its `turns` are the requests that had tools.
    """
    turns = []

    def script(prompt):
        if "<tools>" not in prompt:
            return SUMMARY
        time.sleep(0 if turns else first_token_seconds)
        return replies[min(len(turns), len(replies) - 1)]

    engine = scripted_engine(vocabulary, script, ctx_size=context)
    begin = engine.begin

    def recording_begin(sequence, prompt, *rest, **named):
        known = len(engine.prompts)
        reused = begin(sequence, prompt, *rest, **named)
        turns.extend(Turn(text, len(prompt), reused) for text in engine.prompts[known:] if "<tools>" in text)
        return reused

    engine.begin = recording_begin
    with running(engine, chat_template=TEMPLATE, alias=MODEL, api_key=KEY, **settings) as server:
        server.turns = turns
        yield server
