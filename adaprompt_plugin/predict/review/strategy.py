"""When a review freezes its labels to measure them, and when it goes back to teaching."""

import math
from functools import cached_property

import numpy as np

from ...utils.files import digest
from .answers import Sheet
from .audit import Audit, Evidence
from .learner import Fit
from .planning import Calibration, Plan, best_plan, draws_left, weights_for
from .project import Spending

FIRST_LESSONS = 10  # Before so many answers, nothing shows whether the model's doubts are sound.
FIRST_SHARE, LATER_SHARE, SURVEY_SHARE = 0.8, 0.5, 0.1  # What an audit takes of the risk left.
SURVEY_AFTER = 200  # Answers. A survey also needs so many to be still expected.
SURVEYED = 2000  # With fewer pictures left, the checked share is soon a useful bound by itself.


class Strategy:
    """The choices at one moment of a review with a target.

    Args:
        evidence: That of the latest audit, if there has been one.
        audit_doubts: What the model expected of that audit's labels.
    """

    def __init__(
        self,
        spending: Spending,
        sheet: Sheet,
        fit: Fit,
        evidence: Evidence | None,
        audit_doubts: np.ndarray,
        calibration: Calibration,
        target: float,
    ) -> None:
        self.spending, self.sheet, self.fit, self.evidence = spending, sheet, fit, evidence
        self.audit_doubts, self.calibration = audit_doubts, calibration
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
        return draws_left(evidence, self.audit_doubts, self.calibration, allowed)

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
            plan, risk = Plan(0, 0), SURVEY_SHARE * self.spending.risk_left
        else:
            return None
        fingerprints = [sheet.pictures.fingerprints[row] for row in rows]
        doubts, labels = self.fit.doubts[rows], self.fit.guesses[rows]
        weights = weights_for(doubts, plan.pivot)
        audit = Audit(fingerprints, labels, sheet.pictures.copies[rows], weights, risk, plan.stake)
        # A second project with the same seed must not meet the order that has taught its model.
        occasion = int(digest([fingerprints, labels.tolist()]), 16)
        audit = Audit.shuffled(audit, np.random.default_rng([seed, self.spending.audits, occasion]))
        return audit, self.fit.doubts[[sheet.pictures.rows[key] for key in audit.fingerprints]]

    def _needs_survey(self) -> bool:
        """A long review measures now and then, for a first bound and to test the forecasts."""
        due = SURVEY_AFTER + 2 * self.spending.answers
        long = self.sheet.unanswered.sum() > SURVEYED and self.plan.answers > SURVEY_AFTER
        return bool(long and len(self.sheet.answers) >= due)

    @property
    def _risk(self) -> float:
        return (LATER_SHARE if self.spending.audits else FIRST_SHARE) * self.spending.risk_left
