"""Firefox through geckodriver, behind the few methods of Playwright's page that the tests use.

Playwright itself drives only its own build, or one that has commands which no release has yet.
"""

import base64
import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.tools import tool

# On top of geckodriver's own, which stop updates and most reports.
PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    # Spare processes only slow the start.
    "dom.ipc.processPrelaunch.enabled": False,
}


@contextmanager
def firefox(folder):
    driver = Path(tool("geckodriver"))
    # conda-forge's `firefox` is a script, which geckodriver refuses.
    binary = driver.parent / "FirefoxApp" / "firefox"
    options = {"args": ["-headless"], "prefs": PREFERENCES}
    options |= {"binary": str(binary)} if binary.exists() else {}
    # With the last, Firefox stops rather than contact another machine.
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
    log = folder / "geckodriver.log"
    command = [driver, "--port", "0", "--websocket-port", "0", "--profile-root", folder]
    with log.open("w") as out, subprocess.Popen(command, env=env, stdout=out, stderr=out) as server:
        try:
            while not (port := re.search(r"Listening on \S+:(\d+)\n", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            tab = Tab(int(port[1]), options)
            try:
                yield tab
            finally:
                tab.send("", method="DELETE")
        finally:
            server.terminate()


class Tab:
    def __init__(self, port, options):
        self._port, self._path = port, "/session"
        made = self.send("", {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}})
        self._path += f"/{made['sessionId']}"

    def send(self, path, body=None, method="POST"):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        try:
            connection.request(
                method, self._path + path, json.dumps(body or {}) if method == "POST" else None
            )
            reply = connection.getresponse()
            value = json.load(reply)["value"]
        finally:
            connection.close()
        assert reply.status == 200, value
        return value

    def _element(self, selector):
        (found,) = self.send("/element", {"using": "css selector", "value": selector}).values()
        return f"/element/{found}"

    def goto(self, url):
        self.send("/url", {"url": url})

    def reload(self):
        self.send("/refresh")

    def go_back(self):
        self.send("/back")

    def go_forward(self):
        self.send("/forward")

    def evaluate(self, expression):
        return self.send("/execute/sync", {"script": f"return {expression}", "args": []})

    def click(self, selector):
        self.send(f"{self._element(selector)}/click")

    def type(self, selector, text):
        self.send(f"{self._element(selector)}/value", {"text": text})

    def select_option(self, selector, value):
        self.click(f'{selector} option[value="{value}"]')

    def pdf(self):
        return base64.b64decode(self.send("/print", {"background": True}))
