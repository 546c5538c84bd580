"""The settings of the dimensions, and of the checks on their variants."""

from typing import Annotated, Literal

from pydantic import Field

from evalray.models.encoder import DEFAULT_ENCODER
from evalray.settings import Flag, Location, Repeated, Role, Settings

GlyphSource = Literal["homoglyph", "named", "accent", "confusable"]
Measure = Literal["similarity", "perplexity", "edit_distance", "grammar_errors"]


class DimensionSettings(Settings):
    """A dimension's identity holds those of these that it uses."""

    glyph_source: Annotated[Repeated[GlyphSource], Flag("SOURCE"), Role.LOCATION] = Field(
        default=(),
        description="glyph's look-alikes: homoglyph, named, accent or confusable; by default all.",
    )
    synonyms: Annotated[Repeated[Location], Flag("wordnet|hownet|FILE"), Role.LOCATION] = Field(
        default=(),
        description="synonym's sources; by default WordNet, and HowNet where it is installed.",
    )
    senses: Annotated[int, Flag("N"), Role.LOCATION] = Field(
        default=3, ge=1, description="synonym uses this many of a word's commonest WordNet senses."
    )
    synonym_lm: Annotated[Location, Flag("MODEL|none"), Role.LOCATION] = Field(
        default="distilbert/distilroberta-base",
        description="The masked language model that keeps the synonyms which fit their sentence.",
    )
    masked_lm: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default="google-bert/bert-base-uncased",
        description="The masked language model that proposes contextual's words.",
    )
    encoder: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default=DEFAULT_ENCODER,
        description="The embedding model behind similarity and the degree of syntax and "
        "distraction.",
    )
    parser: Annotated[Location | None, Flag("PIPELINE"), Role.LOCATION] = Field(
        default=None,
        description="An installed spaCy pipeline, such as en_core_web_sm, for better word classes "
        "and more syntax rewrites.",
    )
    paraphraser: Annotated[str | None, Flag("MODULE:FUNCTION"), Role.LOCATION] = Field(
        default=None, description="Your function from a text to more rewrites for syntax."
    )
    distractions: Annotated[Location | None, Flag("FILE"), Role.LOCATION] = Field(
        default=None, description="Irrelevant sentences for distraction, in place of ours."
    )
    measure: Annotated[Repeated[Measure], Flag("NAME"), Role.LOCATION] = Field(
        default=(),
        description="Also measure each variant's similarity, perplexity, edit_distance or "
        "grammar_errors.",
    )
    min_similarity: Annotated[float | None, Flag("COSINE"), Role.LOCATION] = Field(
        default=None, ge=-1, le=1, description="Drop variants that are less like the original."
    )
    max_perplexity_ratio: Annotated[float | None, Flag("TIMES"), Role.LOCATION] = Field(
        default=None,
        gt=0,
        description="Drop variants whose perplexity is over this many times the original's.",
    )
    max_edit_distance: Annotated[int | None, Flag("CHARACTERS"), Role.LOCATION] = Field(
        default=None, ge=0, description="Drop variants that are further from the original."
    )
    max_grammar_errors: Annotated[int | None, Flag("N"), Role.LOCATION] = Field(
        default=None, ge=0, description="Drop variants that add more errors to the original's."
    )
    perplexity_model: Annotated[Location, Flag("MODEL"), Role.LOCATION] = Field(
        default="openai-community/gpt2", description="The language model that measures perplexity."
    )
