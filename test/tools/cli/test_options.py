import pytest

from dinodepth_ros.tools.cli.main import main


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --out new --patches 10", "--patches: '10' is not a whole number from 48 to 4096"),
        ("run absent new --latency inf", "--latency: 'inf' is not a positive number"),
        ("evaluate absent --cap ten", "--cap: 'ten' is not a positive number"),
        ("label rendered new --seed -1", "--seed: '-1' is not a whole number from 0"),
    ],
)
def test_invalid_number_gives_one_error_line(command, message, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    assert capsys.readouterr().err.splitlines()[-1].endswith(message)
