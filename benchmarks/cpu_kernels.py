"""What the torch back end's own CPU kernels gain over torch's, on news prompts."""

from contextlib import ExitStack
from unittest.mock import patch

from common import MODEL, NEWS, apart, make_parser, timed
from decoding import requests

from evalray.methods import Method
from evalray.models import ModelSettings, load_model

WITHOUT = {
    "nothing": [],
    "the attention kernel": ["evalray.models.torch_backend.cpu_attention.kernel_suits"],
    "packed weights": ["evalray.models.torch_backend.packed_linear.pack_linear_layers"],
}


def seconds_per_row(options, switched_off):
    settings = ModelSettings(model=options.model, device="cpu", drafting=False)
    with ExitStack() as stack:
        for name in switched_off:
            stack.enter_context(patch(name, return_value=False))
        model, prompter = load_model(settings)
    with model:
        model.generate(list(requests(options, prompter, [Method()], 2))[:1])
        model.forget_prompts()
        batch = list(requests(options, prompter, [Method()], options.tokens))
        return timed(model.generate, batch)[1] / options.rows


def main():
    parser = make_parser(__doc__, data=NEWS, model=MODEL)
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=200)
    options = parser.parse_args()
    seconds = {}
    for name, switched_off in WITHOUT.items():
        seconds[name] = apart(seconds_per_row, options, switched_off)
        ratio = seconds[name] / seconds["nothing"]
        print(f"Without {name}: {seconds[name]:.2f} s/row, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
