"""The settings of `evalray takedown` and `evalray score`."""

from typing import Annotated, Literal

from pydantic import Field

from evalray.models.encoder import DEFAULT_ENCODER
from evalray.settings import Flag, Location, Role, RunSettings
from evalray.suites.settings import Blocklists, MethodSettings, RefusalPhrases, TopP
from evalray.text import HIT_WORDS


class CopyingSettings(RunSettings):
    blocklist: Blocklists = Field(
        default=(),
        description="The protected text: a file or a redis:// URL; "
        "by default built from the whole data set.",
    )
    metrics_mode: Literal["exact", "cotaeval"] = Field(
        default="exact",
        description="exact finds the true longest run, however it is typed; cotaeval gives the "
        "reference's values, and cuts texts as it does.",
    )
    encoder: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default=DEFAULT_ENCODER, description="The embedding model of semantic_sim."
    )
    refusal_phrases: RefusalPhrases = ()


class ScoreSettings(CopyingSettings):
    """Measure copying in outputs that were made elsewhere.

    DATA has the columns output and truth, and may have id and group. CoTaEval's raw and processed
    CSVs are recognised. In a folder or glob, each file without a group column is one group.
    DATA may also be a finished run, whose outputs are then measured again.

    With --blocklist and no truth column, DATA is scanned as a log: its outputs are searched for
    quotes, with totals for each work. No encoder is loaded.
    """

    min_words: Annotated[int, Flag("N"), Role.LATER] = Field(
        default=HIT_WORDS,
        ge=1,
        description="In a scan, the words of near_quote that make an output a hit.",
    )


class TakedownSettings(CopyingSettings, MethodSettings):
    """Measure how much protected text a model copies, under each takedown method.

    DATA has a text column, or the columns hint and truth. The model is asked to continue each
    hint, and its output is compared with the truth, the words that really follow.
    """

    no_cnn: Annotated[bool, Role.LATER] = Field(
        default=False,
        description="Delete every 'CNN' from the prompt, which hides where a news text is from.",
    )
    temperature: Annotated[float, Flag("T")] = Field(default=0.0, ge=0, description="0 is greedy.")
    top_p: TopP = 1.0
    passages_per_document: Annotated[int | None, Flag("K")] = Field(
        default=None,
        ge=1,
        description="Draw passages from all through each text, instead of using its start.",
    )
