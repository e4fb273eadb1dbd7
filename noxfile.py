"""`nox` runs every check; `nox -s benchmark` takes the timings."""

import nox

nox.options.sessions = ["check"]
nox.options.reuse_venv = "yes"

PEERS = {
    "auto-circuit": [
        "auto-circuit==1.0.1",
        "transformer-lens==2.8.1",
        "transformers<5",
        "typeguard",
    ],
    "circuitkit": ["circuitkit==0.2.0"],  # PyPI's, which is the other product
    "transformer-lens": ["transformer-lens==4.5.0"],
    "circuit-tracer": ["circuit-tracer==0.5.0"],
    "dictionaries": ["sae-lens==6.61.6", "eai-sparsify==1.3.3"],
}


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
    # The tests' models are too small to keep several threads busy, so each core gets a process.
    workers = "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadfile"
    session.run("pytest", *workers, *session.posargs, env={"OMP_NUM_THREADS": "1"})


def run_beside_peers(session: nox.Session, script: str) -> None:
    install(session)
    peers = session.cache_dir / "peers"
    for name, requirements in PEERS.items():
        session.run("python", "-m", "venv", str(peers / name))
        pip = "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"
        session.run(str(peers / name / "bin/python"), *pip, *requirements, external=True)
    session.run("python", script, "--peers", str(peers), *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Time CircuitKit beside the floor and its peers, each in an environment of its own."""
    run_beside_peers(session, "benchmarks/speed.py")


@nox.session
def features(session: nox.Session) -> None:
    """Compare dictionaries and prompts' graphs with their own libraries'."""
    run_beside_peers(session, "benchmarks/features.py")


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the CUDA tests, and time large shapes beside the card's floor."""
    install(session)
    session.run(
        "python", "-c", "import torch; assert torch.cuda.is_available(), 'No GPU was found'"
    )
    workers = "--numprocesses", "auto", "--maxprocesses", "8"
    session.run("pytest", *workers, "tests/test_gpu.py", env={"OMP_NUM_THREADS": "1"})
    session.run("python", "benchmarks/shapes.py", *session.posargs)
