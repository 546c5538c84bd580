"""How many variants one core makes in a second, in rule mode, over the default degrees.

python benchmarks/perturbing.py --data FOLDER
"""

import sys
import time

from common import SST2, make_parser

from evalray.suites.robustness.dimensions import (
    AuxiliaryModels,
    DimensionSettings,
    Setting,
    VariantRequest,
    find_dimension,
)

DEGREES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
CASES: tuple[tuple[str, Setting], ...] = (
    ("typo", "malicious"),
    ("typo", "general"),
    ("glyph", "malicious"),
    ("glyph", "general"),
    ("phonetic", "malicious"),
    ("phonetic", "general"),
    ("synonym", "general"),
    ("inflect", "general"),
)
TARGETS = {"typo": 5000, "glyph": 5000}


def rates(name: str, setting: Setting, texts: list[str], attempts: int) -> tuple[float, float]:
    """Over all degrees, with seeding and each text's preparation, and at the slowest degree."""
    # As with contextual, a masked model's time would hide that of the edits.
    options = DimensionSettings(synonyms=("wordnet",), synonym_lm="none")
    dimension = find_dimension(name, setting, options)
    dimension.load(AuxiliaryModels())
    dimension.prepare(["The tables load at their first use."])
    start = time.process_time()
    examples = dimension.prepare(texts)
    seconds = []
    for degree in DEGREES:
        began = time.process_time()
        dimension.perturb(
            [VariantRequest(one, degree, attempts, at) for at, one in enumerate(examples)]
        )
        seconds.append(time.process_time() - began)
    each = len(texts) * attempts
    return each * len(DEGREES) / (time.process_time() - start), each / max(seconds)


def main() -> None:
    parser = make_parser(__doc__, data=SST2)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--aug-num", type=int, default=20)
    given = parser.parse_args()
    lines = (given.data / SST2).read_text(encoding="utf-8").splitlines()[1 : given.rows + 1]
    texts = [line.split("\t")[0] for line in lines]
    print(f"{'variants a second':<22}{'all degrees':>12}{'slowest':>10}")
    missed = []
    for name, setting in CASES:
        overall, slowest = rates(name, setting, texts, given.aug_num)
        print(f"{f'{name}, {setting}':<22}{overall:>12,.0f}{slowest:>10,.0f}", flush=True)
        if overall < TARGETS.get(name, 0):
            missed.append(f"{name} ({setting}) is under {TARGETS[name]:,}")
    if missed:
        sys.exit(f"Missed a target: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
