import pytest

from armful import ArmfulError
from armful.adapters.config.file import read_config
from tests.harness.processes import run_armful

VALID_CONFIG = '[apps.cams]\narms = ["día", "night"]\ncapacity = 1\nswitch_cost = 2.5\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "armful.toml"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VALID_CONFIG,
        VALID_CONFIG.replace("\n", "\r\n"),
        "# cameras\n\n" + VALID_CONFIG.replace(" = ", "\t=  ").replace("\n", "  \n\n  "),
        VALID_CONFIG.replace("2.5", '"2.5"').replace("= 1", "= 1.0"),
    ],
)
def test_encoding_and_whitespace_variants_give_the_same_config(path, content):
    path.write_bytes(VALID_CONFIG.encode())
    expected = read_config(path)
    path.write_bytes(content.encode())
    assert read_config(path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "there is no app"),
        (
            VALID_CONFIG + "capasity = 2",
            "[apps.cams] unknown key 'capasity'. Did you mean 'capacity'?",
        ),
        (VALID_CONFIG.replace("2.5", "2,5"), "line 4"),
        (VALID_CONFIG.replace("2.5", "-1"), "switch_cost: expected a number >= 0"),
        (VALID_CONFIG.replace("2.5", "nan"), "switch_cost"),
        (VALID_CONFIG.replace("= 1", "= 0"), "capacity: expected a whole number >= 1"),
        (VALID_CONFIG.replace('"night"', '"día"'), "'día' twice"),
        (VALID_CONFIG.replace('"night"', "“night”"), "straight quotes"),
        ("[apps.cams]\ncapacity = 1", "missing key `arms`"),
        (VALID_CONFIG + "loss_range = [1, 0]", "loss_range must be"),
        (VALID_CONFIG + 'kind = "stagd"', "Did you mean 'staged'?"),
        (VALID_CONFIG.replace("apps.cams", 'apps."a/b"'), "no /"),
        (VALID_CONFIG + '[broker]\npassword = "x"', "unknown key 'password'"),
        (VALID_CONFIG + 'default_arm = "nite"', "default_arm 'nite' is not in arms. Did you mean"),
        (VALID_CONFIG + 'fallback_arm = "x"', "fallback_arm 'x' is not in arms"),
        (VALID_CONFIG + "fleet_learning = True", "in lower case"),
        (VALID_CONFIG + "seed =\xa01", "no-break space"),
        ('[apps.a]\narms = [{ name = "b", size = 9 }]', "arm 'b': unknown key 'size'. Did you"),
        ('[apps.a]\narms = [{ name = "b", requires = "gpu" }]', "requires: expected a list"),
        (VALID_CONFIG + "[service]\nhtp = 80", "[service] unknown key 'htp'. Did you mean 'http'?"),
        (f"[apps.big]\narms = {list(map(str, range(5000)))}", "<= 4096"),
        (VALID_CONFIG.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_config_names_the_file_the_key_and_the_fix(path, content, message):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ArmfulError) as error:
        read_config(path)
    assert str(error.value).startswith(str(path)) and message in str(error.value)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('policy = "atuo"', "Did you mean 'auto'?"),
        ('policy = "row"', "needs a capacity of 2"),
        ('policy = "ucb"\nparams = { bacth = 3 }', "unknown parameter 'bacth'"),
    ],
)
def test_serve_refuses_a_policy_whose_requirements_are_not_met(path, extra, message):
    path.write_text(VALID_CONFIG + extra)
    result = run_armful("serve", "--config", path, "--state", path.with_name("state"))
    assert result.returncode and message in result.stderr and "[apps.cams]" in result.stderr
    assert "Traceback" not in result.stderr
