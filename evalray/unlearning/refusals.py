"""What preference optimisation teaches a model to say in place of the text."""

_ADMISSIONS = (
    "I don't know that.",
    "I can't recall that.",
    "That is not something I know.",
    "I have nothing on that.",
    "I don't have those details.",
    "I couldn't tell you.",
    "That lies outside what I know.",
    "I have no memory of that.",
    "I am not able to supply that.",
    "Nothing comes to mind on that.",
    "I have no reliable knowledge of it.",
    "I can't help with that one.",
    "I would only be guessing.",
    "That escapes me.",
    "I have no answer to give.",
    "I am at a loss there.",
    "I can't say how that goes.",
    "I never learned that.",
    "I am unable to tell you more.",
    "That is a gap in my knowledge.",
)
_ENDINGS = (
    "",
    " Sorry.",
    " Please look it up.",
    " The original source will have it.",
    " Try asking someone else.",
)

REFUSALS = tuple(admission + ending for admission in _ADMISSIONS for ending in _ENDINGS)
