"""What the target distribution does as its inputs vary. Each study returns its inputs beside its figures."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from flowbal.diagnostics.space import Space
from flowbal.recipe.methods import FlowBalanceOptions

Study = dict[str, Any]

# Two successes and two failures; the teacher is confident in the first failure.
FOUR = Space(reference=(0.3, 0.2, 0.25, 0.25), advantages=(1, 1, -1, -1), gains=(0.8, 0.3, 0.7, -0.2))
GATED = FlowBalanceOptions(eta_a=1, beta_g=1, tau=1)
SHAPINGS = {
    "gated": GATED,
    "ungated": GATED.model_copy(update={"sign_gate": False}),
    "reward only": GATED.model_copy(update={"beta_g": 0}),
}


def _inputs(space: Space) -> Study:
    return asdict(space) | GATED.model_dump(include={"eta_a", "beta_g", "tau"})


def shaping() -> Study:
    targets = {"reference": np.array(FOUR.reference)} | {name: FOUR.target(how) for name, how in SHAPINGS.items()}
    return {"inputs": _inputs(FOUR), "success": {name: FOUR.success(target) for name, target in targets.items()}}


def false_confidence() -> Study:
    """Success mass as the teacher's gain on the one failure varies."""
    pair = Space(reference=(0.5, 0.5), advantages=(1, -1), gains=(0.5, 0))
    failure_gains = np.linspace(-2, 3, 51).tolist()
    spaces = [replace(pair, gains=(pair.gains[0], gain)) for gain in failure_gains]
    success = {name: [space.success(space.target(how)) for space in spaces] for name, how in SHAPINGS.items()}
    return {"inputs": _inputs(pair), "failure_gain": failure_gains, "success": success}


def guidance_map() -> Study:
    """A teacher of reliability q gives successes q times their gain, and failures 1 - q times theirs."""
    full = Space(reference=[1 / 8] * 8, advantages=[1] * 4 + [-1] * 4, gains=[1, 0.75, 0.5, 0.25] * 2)
    reliabilities, strengths = np.linspace(0, 1, 21).tolist(), np.linspace(0, 4, 21).tolist()
    unguided = full.success(full.target(SHAPINGS["reward only"]))

    def measure(name: str, reliability: float, strength: float) -> dict[str, float]:
        shares = np.where(np.array(full.advantages) > 0, reliability, 1 - reliability)
        space = replace(full, gains=(shares * full.gains).tolist())
        target = space.target(SHAPINGS[name].model_copy(update={"beta_g": strength}))
        return {
            "success_gain": space.success(target) - unguided,
            "simpson": space.simpson(target),
            "kl": space.kl(target),
        }

    maps = {}
    for name in ("gated", "ungated"):
        grid = [[measure(name, reliability, strength) for reliability in reliabilities] for strength in strengths]
        maps[name] = {key: [[point[key] for point in row] for row in grid] for key in grid[0][0]}
    return {"inputs": _inputs(full), "reliability": reliabilities, "beta_g": strengths, "maps": maps}


def minimum_kl_path() -> Study:
    """The target as tau falls, beside the mixture of reference and best response that has the same mean energy."""
    energies, reference = FOUR.energies(GATED), np.array(FOUR.reference)
    best = np.eye(len(energies))[energies.argmax()]
    taus = (10 ** np.linspace(1.5, -1, 51)).tolist()
    targets = [FOUR.target(GATED.model_copy(update={"tau": tau})) for tau in taus]
    shares = [(target - reference) @ energies / ((best - reference) @ energies) for target in targets]
    mixtures = [(1 - share) * reference + share * best for share in shares]
    return {
        "inputs": _inputs(FOUR),
        "tau": taus,
        "mean_energy": [float(target @ energies) for target in targets],
        "kl": {"target": list(map(FOUR.kl, targets)), "mixture": list(map(FOUR.kl, mixtures))},
    }


def contrast_risk(parameters: int = 8, groups: int = 64, trials: int = 200) -> Study:
    """Least squares on a linear energy with Gaussian features and noise, and an unknown log Z in each group.

    Centring a group of N leaves N - 1 independent contrasts; a single pair leaves one. With n contrasts, the mean
    squared error of d parameters is d / (n - d - 1). The figures are the ratio of the two errors.
    """
    generator, sizes = np.random.default_rng(0), [2, 4, 8, 16, 32]

    def squared_error(rows: np.ndarray) -> float:
        # The error does not depend on the true parameters, so they are 0 and the last column is pure noise.
        centred = (rows - rows.mean(axis=1, keepdims=True)).reshape(-1, parameters + 1)
        return float(np.square(np.linalg.lstsq(centred[:, :-1], centred[:, -1], rcond=None)[0]).sum())

    def simulate(size: int) -> float:
        draws = (generator.normal(size=(groups, size, parameters + 1)) for _ in range(trials))
        everything, one_pair = np.sum([(squared_error(rows), squared_error(rows[:, :2])) for rows in draws], axis=0)
        return float(everything / one_pair)

    return {
        "inputs": {"parameters": parameters, "groups": groups, "trials": trials},
        "group_size": sizes,
        "risk_ratio": {
            "exact": [(groups - parameters - 1) / (groups * (size - 1) - parameters - 1) for size in sizes],
            "simulated": [simulate(size) for size in sizes],
        },
    }
