from translution.data.options import Augment
from translution.report.step_cost import step_cost
from translution.training.plan import make_plan
from translution.training.presets import from_keywords


def test_loading_is_counted_inside_the_step(tmp_path):
    (tmp_path / "a.txt").write_text("some words to learn from\n" * 9)
    plan = make_plan(tmp_path / "a.txt", from_keywords(dim=6, depth=1, context=4, batch_size=2))
    whole, loading, ratio = step_cost(plan, Augment(), steps=2)
    assert 0 < loading < whole
    assert ratio > 0
