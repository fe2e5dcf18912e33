"""When a review freezes its labels to measure them, and when it goes back to teaching."""

import math
from functools import cached_property

import numpy as np

from ...utils.files import digest
from .answers import Sheet
from .audit import Audit, Evidence
from .learner import Fit
from .planning import Calibration, Plan, best_plan, draws_left, weights_for
from .project import Project

FIRST_LESSONS = 10  # Before so many answers, nothing shows whether the model's doubts are sound.
FIRST_SHARE, LATER_SHARE, SURVEY_SHARE = 0.8, 0.5, 0.1  # What an audit takes of the risk left.
SURVEY_AFTER, SURVEY_IF_LONGER = 200, 2000  # In answers: those given, and those still expected.


class Strategy:
    """The choices at one moment of a review with a target.

    Args:
        evidence: That of the latest audit, if there has been one.
    """

    def __init__(
        self,
        project: Project,
        sheet: Sheet,
        fit: Fit,
        evidence: Evidence | None,
        calibration: Calibration,
        target: float,
    ) -> None:
        self.project, self.sheet, self.fit, self.evidence = project, sheet, fit, evidence
        self.calibration = calibration
        files = len(sheet.pictures.of_file)
        # So many unanswered files may be wrong.
        self.allowed = math.floor(files * (100 - target) / 100 + 1e-9) - sheet.files(sheet.unsure)

    @cached_property
    def plan(self) -> Plan:
        """The best way on, if it ends with a new audit."""
        sheet = self.sheet
        copies = sheet.files(sheet.unanswered) / max(1, sheet.unanswered.sum())
        doubts, allowed = self.fit.doubts[sheet.unanswered], self.allowed / max(1, copies)
        return best_plan(doubts, self.calibration, allowed, self._risk, len(sheet.named))

    @cached_property
    def draws_left(self) -> float:
        """About how many more answers the present audit needs."""
        evidence = self.evidence
        assert evidence
        covered = evidence.placement.copies[self.sheet.unanswered].sum()
        allowed = self.allowed - (self.sheet.files(self.sheet.unanswered) - covered)
        return draws_left(evidence, self.project.doubts, self.calibration, allowed)

    def gives_up(self) -> bool:
        """Whether teaching, and then a new audit, is clearly cheaper than going on."""
        evidence = self.evidence
        assert evidence
        fair_trial = np.clip(len(self.sheet.pictures) // 40, 15, 60)
        if evidence.draws < fair_trial and evidence.waiting.any():
            return False
        return self.draws_left > 1.2 * self.plan.answers + 5

    def new_audit(self, seed: int) -> tuple[Audit, np.ndarray] | None:
        """An audit and the doubts about its labels, if it is time for one."""
        sheet, rows = self.sheet, np.flatnonzero(self.sheet.unanswered)
        if len(sheet.by_row) < FIRST_LESSONS or not len(rows):
            return None
        if not self.plan.lessons:
            plan, risk = self.plan, self._risk
        elif self._needs_survey():
            plan, risk = Plan(0, 0), SURVEY_SHARE * self.project.risk_left
        else:
            return None
        fingerprints = [sheet.pictures.fingerprints[row] for row in rows]
        doubts, labels = self.fit.doubts[rows], self.fit.guesses[rows]
        weights = weights_for(doubts, plan.pivot)
        audit = Audit(fingerprints, labels, sheet.pictures.copies[rows], weights, risk, plan.stake)
        # A second project with the same seed must not meet the order that has taught its model.
        occasion = int(digest([fingerprints, labels.tolist()]), 16)
        audit = Audit.shuffled(audit, np.random.default_rng([seed, self.project.audits, occasion]))
        return audit, self.fit.doubts[[sheet.pictures.rows[key] for key in audit.fingerprints]]

    def _needs_survey(self) -> bool:
        """A long review measures now and then, for a first bound and to test the forecasts."""
        due = SURVEY_AFTER + 2 * self.project.answers_at_audit
        return len(self.sheet.answers) >= due and self.plan.answers > SURVEY_IF_LONGER

    @property
    def _risk(self) -> float:
        return (LATER_SHARE if self.project.audits else FIRST_SHARE) * self.project.risk_left
