"""`nox` runs every check; `nox -s benchmark` takes the timings."""

import nox

nox.options.sessions = ["check"]
nox.options.reuse_venv = "yes"


def install(session: nox.Session) -> None:
    session.install("--quiet", "--constraint", "constraints.txt", "--editable", ".[dev]")


@nox.session
def check(session: nox.Session) -> None:
    """Lint, type-check, check the import rules and run the tests."""
    install(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("pytest", *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Time the engine against this machine's matrix-product floor."""
    install(session)
    session.run("python", "benchmarks/speed.py", *session.posargs)
