"""How far a sweep has come, in words."""

from collections.abc import Iterable

from .units import STATES, Unit

MOST_LISTED = 3  # Of the units that failed for one and the same reason.


def describe_status(units: Iterable[Unit]) -> str:
    by_state: dict[str, list[Unit]] = {state: [] for state in STATES}
    for unit in units:
        by_state[unit.state].append(unit)
    lines = [', '.join(f'{len(members):,} {state}' for state, members in by_state.items())]
    lines += [f'Running: {unit.label}\n    {unit.log}' for unit in by_state['running']]

    by_error: dict[str, list[Unit]] = {}
    for unit in by_state['failed']:
        by_error.setdefault(unit.error, []).append(unit)
    for error, failed in by_error.items():
        lines.append(f'Failed: {error}')
        lines += [f'  {unit.label}\n    {unit.log}' for unit in failed[:MOST_LISTED]]
        if len(failed) > MOST_LISTED:
            lines.append(f'  and {len(failed) - MOST_LISTED:,} more')
    return '\n'.join(lines)
