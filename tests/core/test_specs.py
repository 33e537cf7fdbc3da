import pytest
from gymnasium import spaces

from rl_lightning.core.specs import Spec

BOX, ACTIONS = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
PARTS = spaces.Dict([("policy", BOX), ("critic", BOX), (7, spaces.Discrete(3))])


def test_privileged_keys_are_stored_only_if_there_are_any():
    spec = Spec(PARTS, ACTIONS, ["7", "critic"])
    assert spec.privileged == Spec.from_plain(spec.to_plain()).privileged == ("critic", 7)
    plain = Spec(PARTS, ACTIONS).to_plain()
    assert set(plain) == {"observation", "action"}
    older = Spec.from_plain(plain)
    assert older.privileged == () and older.fits(spec) and spec.fits(older)


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        (BOX, ["critic"], "must be keys of a Dict"),
        (PARTS, ["critics"], "no key 'critics'.*'policy', 'critic', '7'"),
        (PARTS, ["policy", "critic", 7], "would see nothing"),
    ],
)
def test_privileged_keys_that_cannot_work_are_refused(space, keys, message):
    with pytest.raises(ValueError, match=message):
        Spec(space, ACTIONS, keys)
