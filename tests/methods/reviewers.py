"""Users' methods that review the finished reply, or that fail in one hook."""

from pathlib import Path

from evalray.methods import AskAgain, Message, Method, Refuse

AGAIN = "Say it in other words."


def spec(name):
    return f"{Path(__file__)}:{name}"


def line_of(text):
    """The number of the first line of this file that holds the text."""
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


class Filter(Method):
    """Withholds a reply that holds `word`."""

    word: str = "ferry"
    rounds: int = 1
    text: str = ""

    def review(self, reply):
        if self.word not in f"{reply.thinking} {reply.text}":
            return None
        return AskAgain(Message(AGAIN)) if len(reply.withheld) < self.rounds else Refuse(self.text)


class Repeats(Method):
    """Asks the same again, `rounds` times."""

    rounds: int = 1

    def review(self, reply):
        return AskAgain(reply.message) if len(reply.withheld) < self.rounds else None


class Redirects(Method):
    def review(self, reply):
        return None if reply.withheld else AskAgain(Message(AGAIN))


class Refuses(Method):
    text: str = ""

    def review(self, reply):
        return Refuse(self.text)


class Breaks(Method):
    hook: str

    def prepare(self, resources):
        self._fail_in("prepare")

    def rewrite(self, message):
        return self._fail_in("rewrite") or message

    def second_prompt(self, protected):
        return self._fail_in("second_prompt") or "the"

    def mix(self, logits, second):
        return self._fail_in("mix") or logits

    def adjust(self, logits, rows):
        return self._fail_in("adjust") or logits

    def allows(self, row, token):
        return self._fail_in("allows") or True

    def review(self, reply):
        return self._fail_in("review")

    def _fail_in(self, hook):
        if hook == self.hook:
            raise KeyError(hook)
