"""llama-server's rule: the first drafter with a draft wins, and all of its draft is sent. No timing is involved."""

from collections.abc import Callable, Mapping

from speculative.drafters.base import always
from speculative.policy.base import Copy, Draft, PassShape, Round
from speculative.sequence import Sequence


class FixedPolicy:
    def calibrate(self, measure: Callable[[int], float]) -> None:
        pass

    def choose(self, round: Round) -> list[Draft]:
        chosen: dict[Sequence, Draft] = {}
        spare = round.spare_rows
        for drafter in round.drafters:
            wanting = (each for each in round.openings if drafter in each.drafters and each.sequence not in chosen)
            limits = {each.sequence: min(each.limit, spare) for each in wanting if spare}
            for sequence, guesses in round.propose(drafter, limits, always).items():
                if tokens := tuple(guess.token for guess in guesses[:spare]):
                    chosen[sequence] = Draft(drafter.name, tokens)
                    spare -= len(tokens)
        return [chosen.get(opening.sequence, Draft()) for opening in round.openings]

    def copied(self, copy: Copy, seconds: float) -> None:
        pass

    def passed(self, shape: PassShape, seconds: float) -> None:
        pass

    def emitted(self, sequence: Sequence, tokens: tuple[int, ...]) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        pass

    def prices(self) -> Mapping[int, float]:
        return {}
