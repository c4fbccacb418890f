"""What each command does. It returns the text to print."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from fxpipe._torch.patches import paused_garbage_collection
from fxpipe.cli.formats import PlanReport
from fxpipe.cli.job import CommandJob
from fxpipe.cli.summary import heading, notes_say, verdict
from fxpipe.cli.terminal import Progress
from fxpipe.partition.plan import Plan


def plan(options: Namespace, progress: Progress) -> str:
    """Plans the model, without its weights or the hardware."""
    # A large graph is millions of objects that last, and walking them took a third of the time.
    with paused_garbage_collection():
        job = CommandJob(options, progress, runs=False, trains=not options.inference)
        with job.working("Tracing and planning"):
            best, *others = job.recommend() if options.recommend else [job.plan()]
    return _deliver(PlanReport(best, heading(job), verdict(job, best, others)), options)


def show(options: Namespace, progress: Progress) -> str:
    """Prints or draws a saved plan."""
    return _deliver(PlanReport(Plan.load(options.plan)), options)


def verify(options: Namespace, progress: Progress) -> str:
    """Compares a pipelined step with the unsplit model's."""
    job = CommandJob(options, progress, runs=True, trains=not options.inference)
    with job.working("Tracing and planning"):
        pipe = job.pipeline()
        # A small batch is fastest whole, but then cutting and joining it would go unchecked.
        may_divide = not (options.microbatches or options.plan or notes_say(pipe.plan, "overlap"))
        if pipe.plan.microbatches == 1 and may_divide:
            pipe = job.pipeline(microbatches=2)
    with job.working("Running it split and unsplit"):
        planned = pipe.plan
        report = pipe.verify(*job.workload.args, **job.workload.kwargs)
    return PlanReport(planned, heading(job), [str(report)]).render("table")


def export(options: Namespace, progress: Progress) -> str:
    """Writes the stages as a Python package."""
    folder = options.folder or options.output or Path("stages")
    if options.train and options.inference:
        raise ValueError("--train and --inference ask for different graphs. Pass one of them.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder to export to.")
    job = CommandJob(options, progress, runs=True, trains=options.train)
    for module in job.workload.model.modules():  # A cache is no part of a stage's interface.
        if hasattr(config := getattr(module, "config", None), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]
    with job.working("Tracing and planning"):
        pipe = job.pipeline()
    with job.working("Writing the stages"):
        pipe.export(folder)
    done = f"Wrote {len(pipe.plan.stages)} stages to {folder}. Import it, and call its load()."
    return PlanReport(pipe.plan, heading(job), [done]).render("table")


def _deliver(report: PlanReport, options: Namespace) -> str:
    """Writes the `-o` files, and returns the text to print."""
    for path in options.output:
        report.write(path)
    return report.render(options.format or "table")
