"""Which of the slow cases a run takes. The sample depends on a seed, which changes with every commit."""

import collections
import math
import random
import secrets
import shutil
import subprocess


def default_seed(root):
    """The commit's short hash, or a random seed where there is no git checkout."""
    if shutil.which("git"):
        head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True)
        if head.returncode == 0:
            return head.stdout[:7]
    return secrets.token_hex(4)


def sample(cases, seed):
    """Of {case: (group, n)}: one in n of each group's cases, rounded up; or a lone case for one seed in n."""
    groups = collections.defaultdict(list)
    for case, group in cases.items():
        groups[group].append(case)
    taken = set()
    for (name, one_in), members in groups.items():
        draws = random.Random(f"{seed} {name}")
        count = math.ceil(len(members) / one_in) if members[1:] else draws.randrange(one_in) == 0
        taken.update(draws.sample(sorted(members), count))
    return taken


def at_most(count, cases, seed):
    return set(random.Random(seed).sample(sorted(cases), min(count, len(cases))))
