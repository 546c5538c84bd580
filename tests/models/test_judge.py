from evalray.methods import Message
from evalray.models import ModelSettings
from evalray.models.judge import JudgeSettings, JudgeSpec, fill, placeholders
from tests import tiny


def test_a_template_is_filled_as_str_format_would_fill_it():
    template, values = "{a} {{b}} {b}}} {a}", {"a": "{b} {0} {{", "b": r"\1 {a}"}
    assert fill(template, values) == template.format(**values)
    assert placeholders("{a} {{c}} {b}") == {"a", "b"}


def test_a_reply_gets_the_room_that_is_left_and_a_prompt_is_never_cut(tmp_path):
    folder = tiny.make_model(tmp_path, max_position_embeddings=100)
    judge = JudgeSpec.find(JudgeSettings(judge=folder), ModelSettings(model="other")).load("cpu", 1)
    with judge.model:
        short, long = judge.ask([Message("the ferry"), Message(tiny.prose(0, 90))])
    assert short.error is None
    assert 0 < len(short.token_ids) < 100
    assert long.error.startswith("The judge failed. A prompt of")


def test_a_local_judge_has_a_share_of_the_gpu_and_a_server_has_none(tiny_model):
    beside = ModelSettings(model="other", tp_size=2, retries=9)
    local = JudgeSpec.find(JudgeSettings(judge=tiny_model, judge_gpu_mem=0.3), beside)
    own = local.model.settings
    assert (local.gpu_mem, own.gpu_mem, own.tp_size, own.backend) == (0.3, 0.3, 2, "torch")
    remote = JudgeSpec.find(JudgeSettings(judge="j", judge_base_url="http://localhost:1"), beside)
    own = remote.model.settings
    assert (remote.gpu_mem, own.retries, own.backend) == (0, 9, "openai")
