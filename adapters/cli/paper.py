"""`armful paper`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from armful.adapters.common.outputs import check_outputs, open_text_output
from armful.adapters.experiments.paper import build_experiments, measure_regrets


def command(
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIRECTORY", help="For the figures and regret.csv.")
    ] = Path("paper-figures"),
    quick: Annotated[bool, Option("--quick", help="Stop at 100,000 steps.")] = False,
    figure: Annotated[
        list[int] | None, Option(min=2, max=4, help="Only this figure. Repeatable.")
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=1000, help="Runs at each point.  [default: 5, or 3 if quick]")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, help="Processes.  [default: all cores]")
    ] = None,
) -> None:
    """Figures 2 to 4, with auto beside exp3, rocf and row. In full it takes a few minutes."""
    # This imports Matplotlib, which `--help` does not need.
    from armful.adapters.common.terminal import format_count
    from armful.adapters.experiments.paper_figures import (
        build_final_regret_table,
        draw_experiment,
        format_caption,
        write_regrets_csv,
    )

    selected = [
        each for each in build_experiments(quick=quick) if not figure or each.figure in figure
    ]
    image_paths, csv_path = (
        [out / f"figure-{each.figure}.png" for each in selected],
        out / "regret.csv",
    )
    out.mkdir(parents=True, exist_ok=True)
    check_outputs([*image_paths, csv_path], [])

    seeds = seeds or (3 if quick else 5)
    regrets = measure_regrets([point for each in selected for point in each.points], seeds, workers)
    for experiment, image_path in zip(selected, image_paths, strict=True):
        draw_experiment(experiment, regrets).savefig(image_path, dpi=110)
        print(
            format_caption(experiment),
            build_final_regret_table(experiment, regrets),
            sep="\n",
            end="\n\n",
        )
    with open_text_output(csv_path) as file:
        write_regrets_csv(selected, regrets, file)
    print(
        f"Mean regret over {format_count(seeds, 'seed')}. The figures and every run are in {out}."
    )
