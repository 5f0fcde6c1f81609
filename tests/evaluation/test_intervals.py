import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import ttest_rel

from flowbal.evaluation.intervals import difference_interval

TRIALS = 2000


def verdicts(seeds, problems, seed_sd, taste_sd, *, effect=0.0, sets=1, same_seeds=True):
    """Two recipes whose runs vary by `seed_sd`, and which suit each problem differently by `taste_sd`, in logits."""
    rng = np.random.default_rng(0)

    def side(run_luck, ease):
        chance = expit(run_luck + ease + rng.normal(0, taste_sd, problems))
        return (rng.random(chance.shape) < chance).astype(float)

    found = []
    for _ in range(TRIALS):
        ours, theirs = (rng.normal(0, seed_sd, (count, 1)) for count in seeds)
        pairs = [(side(ours + effect, ease), side(theirs, ease)) for ease in rng.normal(0, 1.5, (sets, problems))]
        found.append(difference_interval(pairs, same_seeds=same_seeds).verdict)
    return np.array(found)


@pytest.mark.parametrize(
    ("seeds", "problems", "seed_sd", "taste_sd", "sets"),
    [
        ((2, 2), 30, 0, 0, 1),  # only the luck of sampling
        ((2, 2), 200, 0.5, 0, 1),
        ((3, 3), 200, 0.5, 0, 1),  # seeds dominate: an interval over problems alone is wrong half the time
        ((5, 5), 30, 0, 3, 1),  # problems dominate
        ((3, 3), 30, 0.3, 1, 3),
        ((2, 5), 100, 0.5, 1, 1),
    ],
)
def test_equal_recipes_are_called_different_at_most_one_time_in_twenty(seeds, problems, seed_sd, taste_sd, sets):
    found = verdicts(seeds, problems, seed_sd, taste_sd, sets=sets, same_seeds=seeds[0] == seeds[1])
    assert np.mean(found != "noise") <= 0.05 + 3 * (0.05 * 0.95 / TRIALS) ** 0.5


def test_a_real_difference_is_found_with_three_seeds():
    found = verdicts((3, 3), 200, 0.1, 0.3, effect=1)
    assert np.mean(found == "better") > 0.7 and "worse" not in found


def test_one_seed_never_makes_a_recipe_better():
    assert set(verdicts((1, 3), 100, 0.5, 0, same_seeds=False)) == {"noise", "needs seeds"}


def test_it_is_the_paired_t_interval_when_only_one_thing_varies():
    ours, theirs = np.random.default_rng(1).random((2, 7))
    expected = ttest_rel(ours, theirs).confidence_interval()
    over_problems = (ours[None], theirs[None])
    over_seeds = (np.tile(ours[:, None], 9), np.tile(theirs[:, None], 9))
    agreeing_seeds = (np.tile(ours, (3, 1)), np.tile(theirs, (3, 1)))
    for pair in (over_problems, over_seeds, agreeing_seeds):
        found = difference_interval([pair], same_seeds=True)
        assert (found.difference - found.margin, found.difference + found.margin) == pytest.approx(tuple(expected))
