"""The main text of FreshQA's source pages. It is cached, as a run resumes only on equal data."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from evalray.data.questions import Question
from evalray.data.web import Page, PageError, download
from evalray.extras import require
from evalray.files import atomic_write, cached
from evalray.hashing import digest

_TOGETHER = 8


class Pages:
    def __init__(self, is_fresh: bool) -> None:
        """`is_fresh` passes over what earlier runs have cached."""
        require("conflicts", "justext")
        self._is_fresh = is_fresh
        self._texts: dict[str, str] = {}
        self.outcomes: Counter[str] = Counter()

    def fill(self, questions: Iterator[Question]) -> Iterator[Question]:
        """Each question that lacks only a context gets the text of its pages."""
        while some := list(islice(questions, _TOGETHER)):
            wanted = [url for question in some for url in _urls(question)]
            urls = [url for url in dict.fromkeys(wanted) if url not in self._texts]
            with ThreadPoolExecutor(_TOGETHER) as pool:
                for url, (outcome, text) in zip(urls, pool.map(self._read, urls), strict=True):
                    self._texts[url] = text
                    self.outcomes[outcome] += 1
            for question in some:
                texts = filter(None, (self._texts[url] for url in _urls(question)))
                yield replace(question, context=question.context or "\n\n".join(texts))

    def _read(self, url: str) -> tuple[str, str]:
        with cached("pages", f"{digest(url)}.json") as path:
            if not self._is_fresh:
                with suppress(FileNotFoundError, TypeError, ValueError):
                    outcome, text = json.loads(path.read_text(encoding="utf-8"))
                    return outcome, text
            found = _fetch(url)
            with atomic_write(path) as draft:
                draft.write_text(json.dumps(found), encoding="utf-8")
        return found


def _urls(question: Question) -> list[str]:
    if question.context or question.is_timeless or not question.answers:
        return []
    return list(dict.fromkeys(url.partition("#")[0] for url in question.urls))


def _fetch(url: str) -> tuple[str, str]:
    try:
        text = _main_text(download(url))
    except PageError as error:
        return str(error), ""
    except (LookupError, ValueError, RecursionError):
        return "that could not be parsed", ""
    return "that were read" if text else "without a main text", text


def _main_text(page: Page) -> str:
    import justext

    if not page.is_html:
        return page.content.decode(page.charset or "utf-8", "replace").strip()
    stoplist = justext.get_stoplist("English")
    paragraphs = justext.justext(page.content, stoplist, encoding=page.charset)
    return "\n".join(one.text for one in paragraphs if not one.is_boilerplate)
