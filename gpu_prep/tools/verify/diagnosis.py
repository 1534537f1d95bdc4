"""Searching for the settings that reproduce a dump.

Each round tries every hypothesis on a sample of the rows, and keeps the one that explains the most.
These count as the causes only if they reproduce the whole dump.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_prep.tools.verify.check import Check, Comparison, Hypotheses, Hypothesis, sample_evenly
from gpu_prep.tools.verify.dump import DumpFormatError
from gpu_prep.tools.verify.settings import Setup

ROUNDS = 8
SAMPLED_ROWS = 128  # of the mismatched rows, and as many of all used rows
MAX_ALTERNATIVES = 2
MAX_STARTS = 3  # several layouts can give a file its size
CLOSE = 0.1  # the fraction of mismatches that an attempt may leave and still be reported
NO_FIT = math.inf, math.inf

Score = tuple[float, ...]


class Diagnosis(NamedTuple):
    causes: list[Hypothesis]
    alternatives: list[Hypothesis]  # each could replace the last cause
    result: Comparison  # under the causes; unless it is `same`, they only came closest


def merge_changes(hypotheses: Sequence[Hypothesis]) -> dict[str, Any]:
    """A key that is set again moves to the end, since a scale and a multiplier undo each other."""
    changes: dict[str, Any] = {}
    for key, value in (item for hypothesis in hypotheses for item in hypothesis.changes.items()):
        changes.pop(key, None)
        changes[key] = value
    return changes


def diagnose(
    check: Check, setup: Setup, result: Comparison | None, recorded: Sequence[Hypothesis]
) -> Diagnosis | None:
    """`recorded` hypotheses are tried first.

    `result` is None if the dump does not fit, and None is returned if nothing makes it fit.
    """
    search = _Search(check, setup, recorded)
    if result:
        return search.run([], result)
    attempts = []
    for start, fitted in search.list_readable_starts():
        attempts.append(search.run([start], fitted))
        if attempts[-1].result.same and start in attempts[-1].causes:
            return attempts[-1]
    return min(attempts, key=lambda diagnosis: diagnosis.result.score, default=None)


class _Search:
    def __init__(self, check: Check, setup: Setup, recorded: Sequence[Hypothesis]) -> None:
        self.check, self.setup, self.recorded = check, setup, recorded
        self.subset = np.arange(SAMPLED_ROWS)
        self.accepted: list[Hypothesis] = []

    def list_readable_starts(self) -> Iterator[tuple[Hypothesis, Comparison]]:
        """Yield the best hypotheses under which the dump's sizes are valid."""
        scored = []
        for hypothesis in itertools.chain(self.recorded, self.check.list_faults(self.setup)):
            score = self._compute_score([hypothesis])
            if score != NO_FIT:
                scored.append((score, hypothesis))
            if not any(score):
                break
        for _, hypothesis in sorted(scored, key=lambda pair: pair[0])[:MAX_STARTS]:
            yield hypothesis, self._compare_all([hypothesis])

    def run(self, start: list[Hypothesis], result: Comparison) -> Diagnosis:
        """`result` is that of the whole dump under the hypotheses to `start` from."""
        self.accepted, self.subset = [*start], self.subset[:0]
        self._extend_subset(result)
        if result.same:
            return Diagnosis(start, [], result)
        for _ in range(ROUNDS):
            best, score, faults = self._find_best()
            if best is None:
                break
            if any(score):
                self.accepted.append(best)
                continue
            full_result = self._compare_all([*self.accepted, best])
            if full_result.same:
                return self._finish(best, faults, full_result)
            if self._compute_score([*self.accepted, best]) < self._compute_score(self.accepted):
                self.accepted.append(best)
        # The whole dump is compared again only if the sample promises that this came close.
        before, after = (sum(self._compute_score(causes)) for causes in ([], self.accepted))
        if start or after <= 2 * CLOSE * before:
            return Diagnosis(self.accepted, [], self._compare_all(self.accepted))
        return Diagnosis(start, [], result)

    def _find_best(self) -> tuple[Hypothesis | None, Score, Hypotheses]:
        """Return the best hypothesis, its score, and the known faults left untried."""
        setup = self.setup.apply_changes(merge_changes(self.accepted))
        best, first = None, self._compute_score(self.accepted)
        lowest, faults = first, self.check.list_faults(setup)
        relaxations = self.check.list_relaxations(setup)
        for hypotheses in (self.recorded, faults, self.check.fit_parameters(setup), relaxations):
            # A relaxation hides some mismatches, so a cause that explains half comes first.
            if hypotheses is relaxations and not first[0] and 2 * lowest[1] <= first[1]:
                break
            for hypothesis in hypotheses:
                score = self._compute_score([*self.accepted, hypothesis])
                # A tolerance counts only as the last cause.
                if score < lowest and not ("rtol" in hypothesis.changes and any(score)):
                    best, lowest = hypothesis, score
                if not any(score):
                    return best, lowest, faults if hypotheses is faults else iter(())
        return best, lowest, iter(())

    def _finish(self, last: Hypothesis, untried: Hypotheses, result: Comparison) -> Diagnosis:
        for hypothesis in self.accepted.copy():
            others = [other for other in self.accepted if other is not hypothesis]
            if self._reproduces([*others, last]):
                self.accepted = others
        equivalent = (other for other in untried if self._reproduces([*self.accepted, other]))
        alternatives = list(itertools.islice(equivalent, MAX_ALTERNATIVES))
        return Diagnosis([*self.accepted, last], alternatives, result)

    def _reproduces(self, hypotheses: list[Hypothesis]) -> bool:
        return not any(self._compute_score(hypotheses)) and self._compare_all(hypotheses).same

    def _compare_all(self, hypotheses: list[Hypothesis]) -> Comparison:
        """Compare every row, and add those that still mismatch to the sample."""
        result = self.check.compare(self.setup.apply_changes(merge_changes(hypotheses)))
        self._extend_subset(result)
        return result

    def _compute_score(self, hypotheses: list[Hypothesis]) -> Score:
        try:
            setup = self.setup.apply_changes(merge_changes(hypotheses))
        except (ValueError, TypeError):  # no config allows them together
            return NO_FIT
        try:
            return self.check.compare(setup, self.subset).score
        except DumpFormatError:
            return NO_FIT

    def _extend_subset(self, result: Comparison) -> None:
        for rows in (result.mismatched_rows, result.used_rows):
            self.subset = np.union1d(self.subset, sample_evenly(rows, SAMPLED_ROWS))
