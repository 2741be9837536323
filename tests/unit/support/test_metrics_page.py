import pytest
from prometheus_client import Counter

from telecine_server import metrics
from tests.support.metrics import LAZY_LABELS, MetricsPage, UnknownMetric

EMPTY = """\
# TYPE telecine_cache_hits_total counter
# TYPE telecine_requests_total counter
# TYPE telecine_requests_in_flight gauge
telecine_requests_in_flight 0.0
"""
COUNTED = """\
# TYPE telecine_cache_hits_total counter
# TYPE telecine_requests_total counter
telecine_requests_total{method="Generate",status="OK"} 3.0
telecine_requests_total{method="PlanVideo",status="OK"} 2.0
"""


def test_samples_are_summed_over_the_labels_left_out():
    page = MetricsPage(COUNTED)
    assert page.total("telecine_requests_total") == 5
    assert page.total("telecine_requests_total", method="PlanVideo") == 2
    assert page.growth_since(MetricsPage(EMPTY), "telecine_requests_total", method="PlanVideo") == 2


@pytest.mark.parametrize("text", [EMPTY, COUNTED], ids=["empty", "counted"])
def test_what_has_not_been_counted_yet_is_zero(text):
    assert MetricsPage(text).total("telecine_cache_hits_total") == 0
    assert MetricsPage(text).total("telecine_cache_hits_total", tier="disk") == 0
    assert MetricsPage(text).total("telecine_requests_total", status="CANCELLED") == 0


@pytest.mark.parametrize("text", [EMPTY, COUNTED], ids=["empty", "counted"])
@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("telecine_cache_hit_total", {}, "no metric"),
        ("telecine_cache_hits", {}, "no metric"),
        ("telecine_decodes_total", {}, "no metric"),
        ("vllm:num_requests_running", {}, "no metric"),
        ("telecine_cache_hits_total", {"level": "disk"}, "no label level"),
        ("telecine_cache_hits_total", {"tier": "disc"}, "no tier 'disc'"),
        ("telecine_requests_total", {"status": "CANCELED"}, "no status 'CANCELED'"),
    ],
)
def test_what_the_server_does_not_have_is_an_error(text, name, labels, cause):
    page = MetricsPage(text)
    with pytest.raises(UnknownMetric, match=cause):
        page.total(name, **labels)
    with pytest.raises(UnknownMetric, match=cause):
        page.growth_since(page, name, **labels)


def test_the_lazy_labels_are_those_that_the_server_declares():
    declared = {
        f"{each._name}_total": set(each._labelnames)
        for each in vars(metrics).values()
        if isinstance(each, Counter) and each._labelnames
    }
    assert {name: set(labels) for name, labels in LAZY_LABELS.items()} == declared
