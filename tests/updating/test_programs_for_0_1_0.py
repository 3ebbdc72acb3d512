"""Programs and scripts that were written for 0.1.0 keep working."""

from pathlib import Path

from fixtures import public_interface

PROMISED = Path(public_interface.__file__).with_name("interface-0.1.0.txt").read_text().splitlines()


def test_every_name_argument_result_field_and_flag_is_still_there():
    today = set(public_interface.facts())
    assert [fact for fact in PROMISED if " requires " not in fact and fact not in today] == []


def test_no_old_call_lacks_an_argument_that_is_now_required():
    required = [fact for fact in public_interface.facts() if " requires " in fact]
    of_old_names = [f for f in required if f"{f.partition(' requires ')[0]} exists" in PROMISED]
    assert of_old_names and set(of_old_names) <= set(PROMISED)
