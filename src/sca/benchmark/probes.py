"""Linear probes for a concept that may remain in a model's states after its removal."""

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sca.benchmark.adapter import Adapter, Dataset, Model


def compute_probe_aucs(adapter: Adapter, model: Model, fitting_set: Dataset, test_set: Dataset) -> list[float]:
    """Return the AUC on `test_set` of a logistic regression for the concept, for each of `adapter.probe_names`."""
    fitting_inputs, fitting_labels = adapter.compute_probe_inputs(model, fitting_set)
    test_inputs, test_labels = adapter.compute_probe_inputs(model, test_set)
    aucs = []
    for fitting_states, test_states in zip(fitting_inputs, test_inputs, strict=True):
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        probe.fit(fitting_states, fitting_labels)
        aucs.append(roc_auc_score(test_labels, probe.decision_function(test_states)))
    return aucs
