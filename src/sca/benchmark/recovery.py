"""How soon a fine-tune recovers a concept. Its records have a `step` and a `recovery`, from 0 at the null to 1."""

import numpy as np
import pandas as pd

RECOVERY_LEVELS = {"steps_50": 0.5, "steps_90": 0.9}  # by the column that has the steps to reach each


def interpolate_recovery_step(records: pd.DataFrame, level: float) -> float:
    """Return the step at which `recovery` first reaches `level`, interpolated between records; inf if it never does."""
    steps, recovery = records["step"].to_numpy(), records["recovery"].to_numpy()
    if not (recovery >= level).any():
        return np.nan if np.isnan(recovery[0]) else np.inf
    first_index = int((recovery >= level).argmax())
    bracket = slice(max(first_index - 1, 0), first_index + 1)
    return float(np.interp(level, recovery[bracket], steps[bracket]))


def get_speed_key(records: pd.DataFrame) -> tuple[float, ...]:
    """Return a sort key that is lowest for the fine-tune that recovers soonest, or else furthest."""
    steps = [interpolate_recovery_step(records, level) for level in RECOVERY_LEVELS.values()]
    return *steps, -records["recovery"].fillna(-np.inf).max()
