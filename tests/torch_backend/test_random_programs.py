"""Random mixtures of views, writes, draws and eager operators, against eager PyTorch."""

import random

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.environment import seeds
from tests.torch_backend.comparing import compiled, shares_memory

SEEDS = seeds(12)
# Each makes a square matrix from two others.
EXPRESSIONS = (
    *(
        "{0} + {1}",
        "{0} * 2",
        "({0} * -1).relu()",
        "{0}.clone()",
        "{0}.sum(0) + {1}",
        "{0} @ torch.eye(len(a))",
    ),
    *(
        "{0}.t()",
        "{0}.t()",
        "{0}[None][0]",
        "{0}[1].expand_as(a) * 1",
        "{0}.reshape(-1).view(len(a), -1)",
        "{0}.unbind()[1] + {1}",
    ),
    *("negated({0})", "negated({0}.t())", "torch.nn.functional.dropout({0}, 0.5)", "torch.full_like({0}, 2)"),
)
WRITES = (
    "{0}.mul_(2)",
    "{0}.add_({1} + 0)",
    "{0}[1].add_(1)",
    "{0}[:, 1:] = 3",
    "{0}.copy_({1} * 1)",
    "bump({0})",
)


@torch.library.custom_op("inloco_tests::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return torch.neg(x, out=torch.empty(x.shape))


@torch.library.custom_op("inloco_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


negated.register_fake(lambda x: x.new_empty(x.shape))


def program(draw):
    names, lines = ["a", "b", "c"], ["def function(a, b, c):"]
    for number in range(draw.randint(4, 14)):
        if draw.random() < 0.25:
            lines.append(draw.choice(WRITES).format(*draw.choices(names, k=2)))
        else:
            lines.append(f"v{number} = " + draw.choice(EXPRESSIONS).format(*draw.choices(names, k=2)))
            names.append(f"v{number}")
    return "\n    ".join([*lines, f"return [{', '.join(draw.choices(names[-6:], k=4))}[1:]]"])


def outcome(function, size):
    torch.manual_seed(size)
    a, b, c = (torch.randint(-3, 4, (size, size * step)).float()[:, ::step] for step in (1, 1, 2))
    return function(a, b.t(), c), [a, b, c]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_aliases_are_eagers(seed):
    source, names = program(random.Random(seed)), dict(globals())
    print(source)
    exec(source, names)
    is_dynamic = seed % 3 == 0 and "unbind" not in source
    fast = compiled(names["function"], is_dynamic)
    for size in (5, 6 if is_dynamic else 5):
        ours, theirs = outcome(fast, size), outcome(names["function"], size)
        assert_close(ours, theirs)
        sharing = [[shares_memory(one, other) for one in it[0] for other in it[1]] for it in (ours, theirs)]
        assert sharing[0] == sharing[1]
