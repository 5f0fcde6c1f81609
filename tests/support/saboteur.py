"""A method that misbehaves inside the learner at a chosen step, the first time or every time."""

import os
import re
import signal
import time
from pathlib import Path

from flowbal.methods.grpo import Grpo
from flowbal.recipe.methods import GrpoOptions
from flowbal.sync.transport import Sender


class Saboteur(Grpo):
    def __init__(self, options):
        super().__init__(GrpoOptions(skip_equal_rewards=False))
        self.plan, self.folder = options.options["plan"], Path(options.options["folder"])

    def needs(self, outcome):
        with (self.folder / "seen.txt").open("a") as file:
            print(outcome.step, file=file)
        deed, done = self.plan.get(f"step{outcome.step}"), self.folder / f"done-{outcome.step}"
        if deed == "crash":
            raise RuntimeError(f"crash number {len((self.folder / 'seen.txt').read_text().split())}")
        if deed and not done.exists():
            done.touch()
            getattr(self, deed)()
        return super().needs(outcome)

    def hang(self):
        time.sleep(600)

    def kill_sampler_in_sync(self):
        tick = Sender.tick

        def kill_half_way(sender, number):
            if number == len(sender.layout) // 2:
                Sender.tick = tick
                log = (self.folder / "logs" / "sampler-0.log").read_text()
                os.kill(int(re.findall(r"is process (\d+)", log)[-1]), signal.SIGKILL)
            return tick(sender, number)

        Sender.tick = kill_half_way
