"""The sample of slow cases that a run takes."""

import subprocess

from sampling import at_most, default_seed, sample

CASES = {f"a{i}": ("a", 30) for i in range(61)} | {"b": ("b", 15), "c0": ("c", 1), "c1": ("c", 1)}


def test_each_group_gives_its_share_and_some_seed_reaches_every_case():
    samples = [sample(CASES, str(seed)) for seed in range(300)]
    assert all(len(taken - {"b"}) == 5 and taken > {"c0", "c1"} for taken in samples)
    assert 10 < sum("b" in taken for taken in samples) < 35
    assert set().union(*samples) == set(CASES)


def test_a_seed_repeats_its_sample_in_any_order_of_collection():
    assert sample(CASES, "415b115") == sample(dict(reversed(CASES.items())), "415b115") != sample(CASES, "169a4ff")


def test_a_limit_takes_that_many_cases_and_some_seed_reaches_every_one():
    samples = [at_most(10, CASES, str(seed)) for seed in range(100)]
    assert {len(taken) for taken in samples} == {10}
    assert set().union(*samples) == set(CASES) == at_most(100, CASES, "0")
    assert at_most(10, list(reversed(CASES)), "0") == samples[0]


def test_the_seed_is_the_commit_and_random_outside_a_checkout(tmp_path):
    assert default_seed(tmp_path) != default_seed(tmp_path)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init"], check=True)
    subprocess.run([*git, "commit", "--allow-empty", "--no-gpg-sign", "-m", "First"], check=True)
    assert subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).startswith(default_seed(tmp_path))
