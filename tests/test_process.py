import subprocess
import sys

# In a process of its own, since the collector's settings are global.
SERVE = """
import weakref
from collections import deque
from evalray._util.process import collect_garbage_as_usual, collect_garbage_rarely

class Reply:
    def __init__(self):
        self.cycle = self

collect_garbage_rarely()
loaded = [[] for _ in range(1_000_000)]
collect_garbage_as_usual()
alive, running, most = weakref.WeakSet(), deque(maxlen=1000), 0
for _ in range(300_000):
    running.append(Reply())
    alive.add(running[-1])
    most = max(most, len(alive))
print(most)
"""


def test_finished_replies_do_not_pile_up_once_a_server_has_loaded():
    most_alive = int(subprocess.check_output([sys.executable, "-c", SERVE]))
    assert 1000 <= most_alive < 30_000
