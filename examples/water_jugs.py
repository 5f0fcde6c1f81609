"""A step-wise environment of your own: measure an amount of water with two jugs.

    flowbal train smollm2-135m/for_blocksworld output_dir=runs/jugs \\
        data.train=examples/water_jugs.py:WaterJugs 'eval.data=[examples/water_jugs.py:WaterJugs]'
"""

from flowbal import Environment


class WaterJugs(Environment):
    rules = "Get the goal amount into either jug. You can fill a jug, empty it, or pour it into the other."
    max_steps = 4

    def __init__(self, small, large, goal):
        self.sizes, self.goal, self.start = (small, large), goal, (0, 0)
        self.statement = f"The small jug holds {small} litres and the large one {large}. Goal: {goal} litres."

    @classmethod
    def generate(cls, random, subset, split):
        """Problems without a solution are passed over, and so are those that another split has."""
        large = random.randint(31, 40) if split == "example" else random.randint(3, 30)
        small = random.randint(2, large - 1)
        return {"small": small, "large": large, "goal": random.choice([large - small, abs(large - 2 * small)])}

    def moves(self, state):
        (small, large), (small_size, large_size) = state, self.sizes
        up, down = min(small, large_size - large), min(large, small_size - small)
        results = {
            "fill small": (small_size, large),
            "fill large": (small, large_size),
            "empty small": (0, large),
            "empty large": (small, 0),
            "pour small into large": (small - up, large + up),
            "pour large into small": (small + down, large - down),
        }
        return {action: result for action, result in results.items() if result != state}

    def actions(self, state):
        return list(self.moves(state))

    def after(self, state, action):
        return self.moves(state)[action]

    def solved(self, state):
        return self.goal in state

    def describe(self, state):
        return f"small has {state[0]}, large has {state[1]}."
