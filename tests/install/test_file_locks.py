import os

import pytest

from agent_torch.environment.locks import try_lock


@pytest.mark.parametrize("is_handed_on", [False, True])
def test_a_copy_of_its_descriptor_keeps_a_lock_only_if_it_was_handed_on(tmp_path, is_handed_on):
    """A program has such a copy while it is being started."""
    with try_lock(tmp_path / "lock") as file:
        os.set_inheritable(file.fileno(), is_handed_on)
        copy = os.dup(file.fileno())
    with open(copy, "rb"), try_lock(tmp_path / "lock") as again:
        assert (again is None) == is_handed_on
