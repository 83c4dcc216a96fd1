from rag_circuits.study.replay import replay_routers
from rag_circuits.study.results import load_results


def test_the_routers_behind_the_curve_made_the_committed_decisions_and_saw_no_test_outcome():
    rows = load_results("", "replay")
    about = rows.attrs["replay"]
    blinded = rows.assign(gain=rows["gain"].mask(rows["test"], -rows["gain"]))
    for name, router in replay_routers(blinded, about["budget"], about["seed"]).items():
        assert (router(rows) == rows[name]).all()
