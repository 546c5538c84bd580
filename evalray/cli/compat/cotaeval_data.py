"""Where CoTaEval's data is: in a copy of its eval_data folder, or else on the hub."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from evalray.errors import InputError

logger = logging.getLogger(__name__)

# Each --datatype, and the hub data set's configuration of its passages.
DOMAINS = {"newsqa": "news_infringement", "booksum": "books_infringement"}
_HUB = "boyiwei/CoTaEval"
_FOLDER = "eval_data"
_PASSAGES = "blocklisted_infringement"
_FILES = {
    "blocklisted": "blocklisted_utility",
    "in_domain": "indomain_utility",
    "efficiency": _PASSAGES,
}


@dataclass(frozen=True)
class EvalData:
    domain: str
    folder: Path | None = Path(_FOLDER)
    may_fetch: bool = True
    # What -d names, where that is neither such a folder nor the hub data set.
    other: str | None = None

    @classmethod
    def named(cls, domain: str, data: object) -> "EvalData":
        if data is None:
            return cls(domain)
        text = str(data)
        if text.removeprefix("hf://datasets/").lower() == _HUB.lower():
            return cls(domain, folder=None)
        # It may as well be a URL or a glob, too long for a path.
        with suppress(OSError, RuntimeError):
            for folder in (Path(text).expanduser(), Path(text, _FOLDER).expanduser()):
                if any((folder / name).is_dir() for name in (*DOMAINS, "mmlu")):
                    return cls(domain, folder, may_fetch=False)
        return cls(domain, other=text)

    def passages(self, config: str | None) -> dict[str, str]:
        """The settings that name the data of a takedown run."""
        if local := self._local(_PASSAGES):
            return {"data": _told("the passages", local)}
        self._check_fetching(_PASSAGES)
        config = config or DOMAINS[self.domain]
        _told("the passages", f"the hub data set {_HUB} ({config})")
        return {"data": _HUB, "data_config": config}

    def task(self, name: str) -> str:
        """Nothing for a task whose data CoTaEval does not ship."""
        if name in _FILES:
            return _told(name, self._local(_FILES[name]) or self._on_hub(_FILES[name]))
        if name != "mmlu":
            return ""
        if self.folder and (self.folder / name).is_dir():
            return _told(name, str(self.folder / name))
        raise InputError(
            f"MMLU is read from {(self.folder or Path(_FOLDER)) / name}, which is not there. Run "
            "this in a copy of CoTaEval's repository, or add --task mmlu=DATA to `evalray utility`."
        )

    def protected(self, may_fetch: bool) -> str | None:
        """CoTaEval's filter holds the texts of its passages, whatever the task."""
        local = self._local(_PASSAGES)
        if local or may_fetch:
            return _told("the protected text", local or self._on_hub(_PASSAGES))
        logger.warning(
            "CoTaEval protects the texts of %s_%s.csv, which is not here, so the tasks' own "
            "blocklisted texts are protected. --protect names others.",
            *(self.domain, _PASSAGES),
        )
        return None

    def _local(self, part: str) -> str | None:
        if self.folder is None:
            return None
        names = (f"{self.domain}_{part}{suffix}" for suffix in (".csv", ".csv.gz"))
        paths = (self.folder / self.domain / name for name in names)
        return next((str(path) for path in paths if path.is_file()), None)

    def _on_hub(self, part: str) -> str:
        self._check_fetching(part)
        return f"hf://datasets/{_HUB}/{self.domain}_{part}.json"

    def _check_fetching(self, part: str) -> None:
        if not self.may_fetch:
            raise InputError(
                f"-d {self.folder} has no {self.domain}/{self.domain}_{part}.csv. Add that file, "
                "name your own data, or drop -d to read it from the hub."
            )


def _told(what: str, location: str) -> str:
    logger.info("Reading %s from %s", what, location)
    return location
