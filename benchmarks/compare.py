"""python -m benchmarks.compare [SET...]: hashindex against its peers, at equal recall."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.peers import peers
from benchmarks.sets import SETS
from benchmarks.summary import GOALS, HEADLINE, OURS, OURS_BY_FAISS, summarise
from hashindex.bench.contender import Contender, Goal
from hashindex.bench.data import Dataset, load_dataset
from hashindex.bench.download import CACHE, locate
from hashindex.bench.own_contenders import HashIndex, list_contenders
from hashindex.bench.plots import SINGLE_THROUGHPUT, THROUGHPUT, plot
from hashindex.bench.report import Report
from hashindex.bench.run import Plan, measure

MAX_LATENCY = 0.005  # seconds per query; hundreds of times what the fastest take
MAX_FLAT_ROWS = 50_000  # up to this, a flat scan may be the fastest peer


def list_goals(data: Dataset, learn: bool) -> dict[Contender, Sequence[Goal]]:
    learns = learn and data.sample is not None
    found: dict[Contender, Sequence[Goal]] = {HashIndex(learns=learns, label=OURS): GOALS}
    found |= dict.fromkeys(peers(data), GOALS)
    if len(data.rows) <= MAX_FLAT_ROWS:
        found |= dict.fromkeys(list_contenders(data, ["exact", "kmeans"]), GOALS)
    by_faiss = HashIndex(learns=learns, scanner="faiss", label=OURS_BY_FAISS)
    return found | dict.fromkeys([by_faiss, *list_contenders(data, ["lsh"])], (HEADLINE,))


def parse_regex(
    context: click.Context, option: click.Parameter, text: str | None
) -> re.Pattern | None:
    try:
        return None if text is None else re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None


def matches(wanted: re.Pattern | None, contender: Contender) -> bool:
    return bool(wanted and (wanted.search(repr(contender)) or wanted.search(contender.family)))


pattern_option = functools.partial(click.option, metavar="PATTERN", callback=parse_regex)
folder = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("sets", nargs=-1)
@click.option("-o", "--output", type=folder, default="bench-results", help="Folder for results.")
@pattern_option("--only", help="Measure only the builds or families that match.")
@pattern_option("--skip", help="Leave out those that match.")
@pattern_option("--rebuild", help="Build those that match anew, even with --cached-only.")
@pattern_option("--build", help="Build those that match if they are missing, and no others.")
@click.option("--cached-only", is_flag=True, help="Leave out builds that are not in the cache.")
@click.option("--rounds", type=click.IntRange(min=0), default=3, help="0 only builds and tunes.")
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=0.2, help="For each timing."
)
@click.option("--learn", is_flag=True, help="Give hashindex a set's `learn` sample of queries.")
@click.option("--report-only", is_flag=True, help="Summarise the results already in the folder.")
@click.option("--cache", type=folder, default=CACHE, help="Folder of sets and built indexes.")
def main(
    sets: tuple[str, ...],
    output: Path,
    only: re.Pattern | None,
    skip: re.Pattern | None,
    rebuild: re.Pattern | None,
    build: re.Pattern | None,
    cached_only: bool,
    rounds: int,
    seconds: float,
    learn: bool,
    report_only: bool,
    cache: Path,
) -> None:
    """Compare hashindex with other libraries on SETS: files, or names as in `hashindex bench`.

    By default, the sets that `python -m datasets` makes.
    """
    rebuilt: set[tuple[str, str]] = set()

    def run(path: Path) -> Report:
        data = load_dataset(path)

        def should_rebuild(contender: Contender) -> bool:
            # Sets with the same rows share a build.
            key = data.fingerprint, repr(contender)
            wanted = matches(rebuild, contender) and key not in rebuilt
            rebuilt.add(key)
            return wanted

        plan = Plan(
            cache,
            rounds,
            seconds,
            MAX_LATENCY,
            build=lambda contender: matches(build, contender) if build else not cached_only,
            rebuild=should_rebuild,
            progress=functools.partial(click.echo, err=True),
        )
        everyone = list_goals(data, learn)
        chosen = {
            contender: goals
            for contender, goals in everyone.items()
            if (only is None or matches(only, contender)) and not matches(skip, contender)
        }
        report = measure(data, chosen, plan)
        unasked = [repr(c) for c in everyone if c not in chosen and repr(c) not in report.builds]
        report.left_out |= dict.fromkeys(unasked, "not asked for")
        if rounds:
            report.write(output)
        click.echo(report.text() + "\n")
        return report

    try:
        if report_only:
            names = [Path(name).stem for name in sets or SETS]
            reports = [Report.load(output / f"{name}.json") for name in names]
        else:
            reports = [run(path) for path in [locate(name, cache) for name in sets or SETS]]
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error
    if any(report.results for report in reports):
        summary = summarise(reports)
        (output / "summary.md").write_text(summary + "\n")
        for name, axis in ("headline", THROUGHPUT), ("single", SINGLE_THROUGHPUT):
            plot([(report, axis) for report in reports], HEADLINE.k, output / f"{name}.png")
        click.echo(summary)


if __name__ == "__main__":
    main()
