"""What a comparison's figures say, in a few sentences."""

import math
import statistics

from translution.comparison.results import Record, summary
from translution.comparison.table import quality_title, score_cell
from translution.tasks.metrics import METRICS, badness, baseline, shown

SIGNIFICANCE = 0.05
_DETAILED = 3  # rivals that get a sentence each


def verdict(results: Record) -> list[str]:
    """The best mixer, its lead over each rival, the trivial baseline, and the time to reach a common quality."""
    split, metric = results["split"], results["metric"]
    means = {e["name"]: found[0] for e in results["entries"] if (found := summary(e, split, metric))}
    ranked = sorted((e for e in results["entries"] if e["name"] in means), key=lambda e: _bad(means[e["name"]], metric))
    if not ranked:
        return ["No verdict: no run has a score yet."]
    best, *rivals = ranked
    learned = [entry for entry in ranked if not _collapsed(entry, split, metric)]
    leads = [_lead(best, rival, split, metric) for rival in rivals]
    score = f"{quality_title(results)} {score_cell(best, split, metric).text}"
    if not learned:
        lines = ["No mixer beats the trivial baseline. Try more --steps, or other --rates."]
    elif not rivals:
        lines = [f"{best['name']} has {score}, and no rival."]
    else:
        standing = "is best" if all(clear for clear, _ in leads) else "has the best score, but is no clear winner"
        lines = [f"{best['name']} {standing}: {score}.", *(sentence for _, sentence in leads[:_DETAILED])]
        for clear, words in ((False, "may be"), (True, "is beyond the")):
            rest = zip(rivals[_DETAILED:], leads[_DETAILED:], strict=True)
            if names := [rival["name"] for rival, lead in rest if lead[0] == clear]:
                lines.append(f"Its lead {words} noise over {', '.join(names)}.")
    if trivial := baseline(best["runs"][0][split], metric):
        lines.append(f"The trivial baseline, {trivial.answer}, has {shown(trivial.metric, trivial.value)}.")
    lines += [f"Warning: {entry['name']} does no better than the baseline." for entry in ranked if entry not in learned]
    if waiting := [entry["name"] for entry in results["entries"] if entry["status"] != "done"]:
        lines.append(f"Not finished: {', '.join(waiting)}.")
    return lines + _times(learned, metric) + _terms(ranked)


def paired_p(differences: list[float], resolution: float = 0.0) -> float:
    """The two-sided p-value of Student's paired t-test. Scores that move in steps vary by at least `resolution`."""
    freedom, mean = len(differences) - 1, abs(statistics.fmean(differences))
    angle = math.atan2(mean * math.sqrt(len(differences) / freedom), max(statistics.stdev(differences), resolution))
    odd = freedom % 2
    term, series = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):  # Abramowitz and Stegun, 26.7.3 and 26.7.4
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return max(0.0, 1 - (2 / math.pi * (angle + math.sin(angle) * series) if odd else math.sin(angle) * series))


def _bad(value: float | None, metric: str) -> float:
    return badness({metric: value}, metric)


def _collapsed(entry: Record, split: str, metric: str) -> bool:
    trivial = baseline(entry["runs"][0][split], metric)
    if trivial is None or (found := summary(entry, split, trivial.metric)) is None:
        return False
    return _bad(found[0], trivial.metric) >= _bad(trivial.value, trivial.metric) - 1e-9 * abs(trivial.value)


def _lead(best: Record, rival: Record, split: str, metric: str) -> tuple[bool, str]:
    """Whether it is beyond the noise, and a sentence. A seed gives both the same batches, so the runs are paired."""
    ours, theirs = ({run["seed"]: run[split] for run in entry["runs"]} for entry in (best, rival))
    gaps = [badness(theirs[seed], metric) - badness(ours[seed], metric) for seed in ours.keys() & theirs.keys()]
    if not gaps or not all(map(math.isfinite, gaps)):
        return False, f"It shares no scored seed with {rival['name']}."
    gap, percent = statistics.fmean(gaps), METRICS[metric].form.endswith("%")
    lead = f"Its lead over {rival['name']}, {f'{100 * gap:.2f} points' if percent else f'{gap:.3g}'},"
    if len(gaps) == 1:
        return False, f"{lead} rests on one seed and may be noise: use --seeds 3."
    p = paired_p(gaps, 1 / best["runs"][0][split]["examples"] if percent else 0.0)
    clear = gap > 0 and p < SIGNIFICANCE
    test = f"paired t-test over {len(gaps)} seeds, p {'< 0.001' if p < 0.001 else f'= {p:.2g}'}"
    return clear, f"{lead} is {'beyond' if clear else 'within'} the noise ({test})."


def _times(entries: list[Record], metric: str) -> list[str]:
    """On validation data, at the first validation by which the mean over the seeds was as good."""
    if len(entries) < 2 or not all(run.get("progress") for entry in entries for run in entry["runs"]):
        return []
    curves = {entry["name"]: _mean_progress(entry, metric) for entry in entries}
    weakest = max(curves, key=lambda name: curves[name][-1][1])
    goal = curves[weakest][-1][1]
    times = {name: next(seconds for seconds, bad in curve if bad <= goal) for name, curve in curves.items()}
    each = ", ".join(
        f"{name} {times[name]:,.{int(times[name] < 10)}f} s" for name in sorted(times, key=times.__getitem__)
    )
    quality = shown(metric, -goal if METRICS[metric].higher_is_better else goal)
    return [f"Training time to reach {weakest}'s final validation {quality}, at most: {each}."]


def _mean_progress(entry: Record, metric: str) -> list[tuple[float, float]]:
    """Seconds and badness at each step at which every seed was validated."""
    runs = [{step: (seconds, _bad(x, metric)) for step, seconds, x in run["progress"]} for run in entry["runs"]]
    steps = sorted(set.intersection(*map(set, runs)))
    means = ([statistics.fmean(run[step][part] for run in runs) for step in steps] for part in (0, 1))
    return list(zip(*means, strict=True))


def _terms(entries: list[Record]) -> list[str]:
    """Says so if the mixers did not have about the same time."""
    seconds = {entry["name"]: entry["steps"] * entry["step_seconds"] for entry in entries}
    slow, fast = max(seconds, key=seconds.__getitem__), min(seconds, key=seconds.__getitem__)
    timed = all(entry["options"]["match"] == "time" for entry in entries)
    if timed or seconds[slow] < 1.1 * seconds[fast]:
        return []
    ratio = seconds[slow] / seconds[fast]
    return [f"This is not at equal time: {slow} trained {ratio:.1f} times as long as {fast}. See --match time."]
