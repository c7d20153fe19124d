"""The metric and folds tags are JSON lists, whose order is part of the stored format."""

from regtrack.evaluation.metrics import Metric
from regtrack.evaluation.results import FoldLosses, ModelResult
from regtrack.tracking.runs import reader

METRIC = Metric(name="gain", is_root=False, higher_is_better=True, fingerprint="abc")
FOLD_LOSSES = FoldLosses(
    loss=[1.5, 2.5], weight=[10.0, 11.0], overlap=0.25, digest="def", metric=METRIC
)
TAGS = {
    "regtrack.metric": '["gain", false, true, "abc"]',
    "regtrack.folds": '[[1.5,2.5],[10.0,11.0],0.25,"def"]',
}


def test_tags_are_written_in_the_stored_order():
    result = ModelResult(name="m", type_name="OLS", metric=METRIC, fold_losses=FOLD_LOSSES)
    assert reader.build_result_tags(result).items() >= TAGS.items()


def test_tags_are_read_in_the_stored_order():
    assert reader.read_metric_tag(TAGS) == METRIC
    assert reader._read_folds_tag(TAGS, METRIC) == FOLD_LOSSES
