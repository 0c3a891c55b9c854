"""Results whose tables follow from known drops."""

import numpy as np
import pandas as pd
import support

from sca.tasks.colour.analyses import drops, edit

OPS = support.KNOWN_OPS
CONTROL = {"anchor": None}


class SyntheticResults(support.FakeResults):
    def write_drops(self, skill=0.9, **known_drops):
        """Write the tables for an EEM of 0.6 and a null of 0.1. `known_drops` is [seed][op], by condition."""
        scores = []
        for condition, seed in self.experiment.runs:
            drops_by_edit = {
                name: known_drops.get(f"{condition.name}_{name}", known_drops[condition.name])
                for name in self.experiment.edits
            }
            edited = [
                {"edit": name, "dose": 1.0, "op": OPS, "eem": 0.6 - np.array(drops_by_edit[name][seed - 1])}
                for name in drops_by_edit
            ]
            self.write_table(f"runs/{condition.name}/{seed}/edits.parquet", pd.concat(map(pd.DataFrame, edited)))
            scores += [(condition.name, seed, 3, op, 0.6, 0.1, skill) for op in (*OPS, "all")]
        self.write_table(
            "scores", pd.DataFrame(scores, columns=["condition", "seed", "examples", "op", "eem", "null", "skill"])
        )
        targets = self.table("scores").query("op == 'difference'")
        self.write_table(
            "targets", pd.concat(targets.assign(edit=name, dose=1.0, landing=0.5) for name in self.experiment.edits)
        )
        self.write_table("drops", drops.compute_drops_table(self))
        self.write_table("doses", drops.compute_doses_table(self))
        self.write_table("criteria", edit.compute_criteria_table(self))
        criteria = self.write_table("run-criteria", drops.compute_run_criteria_table(self))
        runs = criteria.query("edit == 'main'").assign(hsv_skill=1.0, skill=skill, eem=0.6)
        runs = runs.assign(net_eem=0.0, margin=0.7, landing=0.5)
        return self.write_runs(runs.drop(columns="edit")).set_index(["condition", "seed"])

    def write_runs(self, runs):
        """Write the table `runs`, with its provenance. A run without a `spill_raw` has diverged."""
        has_diverged = runs["spill_raw"].isna() if "spill_raw" in runs else pd.Series(False, runs.index)
        runs = runs.assign(**{name: runs[name].mask(has_diverged) for name in runs.filter(["eem", "skill"])})
        provenance = {"step": 10, "device": "cpu", "backend": "plain", "libraries": "torch 2"}
        return self.write_table("runs", runs.assign(diverged=has_diverged, **provenance))
