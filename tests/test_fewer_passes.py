"""Spreading the path over the rows, and evaluation that stops once it is settled."""

import attrs
import pytest
import torch

from circuitkit import Estimate, Evaluation, Workbench, evaluate_circuit
from circuitkit.workflow.measurements import Measurements
from circuitkit.workflow.uncertainty import block_ends
from circuitkit_algos.discovery.eap import eap_ig
from circuitkit_algos.discovery.path import Path
from circuitkit_algos.options import Integration
from circuitkit_algos.pillars.baselines import still_in_the_race

from helpers import MANY_ROWS, assert_close, write_task
from test_engine import EXAMPLES, every_level, experiment, naive


@every_level
@pytest.mark.parametrize("batch_size", [None, 3])
def test_each_row_is_scored_at_its_own_points(level, batch_size):
    setup = experiment("gemma2", level, batch_size=batch_size)
    options = Integration(ig_steps=2, ig_rule="spread")
    offsets = Path(setup, options).offsets.tolist()
    assert sorted(offsets) == pytest.approx([(row + 0.5) / 8 for row in range(8)])
    by_row = [
        naive("gemma2").scores(setup.graph, [example], alphas=[offset / 2, (1 + offset) / 2])
        for example, offset in zip(EXAMPLES, offsets, strict=True)
    ]
    assert_close(eap_ig(setup, options), torch.stack(by_row).mean(0))


def test_spread_takes_more_points_on_fewer_rows_and_the_other_rules_take_five():
    def steps(rows, **keys):
        setup = experiment("gpt2", "node", examples=EXAMPLES[:1] * rows)
        return Path(setup, Integration(**keys)).steps

    assert [steps(rows, ig_rule="spread") for rows in (8, 64, 999)] == [5, 4, 2]
    assert [steps(999), steps(999, ig_rule="left"), steps(8, ig_steps=3)] == [5, 5, 3]


@pytest.fixture
def circuit(able, tmp_path):
    """On a task that leaves 168 unseen rows."""
    rows = [
        [f"{name}. {prompt}", answer, f"{name}. {other}", foil]
        for name in ("Tom", "Mary", "Anna", "Ben")
        for prompt, answer, other, foil in MANY_ROWS
    ]
    return able(task=write_task(tmp_path, rows), pruning__target_sparsity=0.3)


def test_a_figure_that_stops_early_is_that_of_its_own_rows(circuit):
    evaluation = Workbench.for_circuit(circuit).evaluation(circuit)
    masks = torch.stack([evaluation.same_size(each) for each in evaluation.random_scores(6)])
    found, rows = evaluation.rough_faithfulness(masks)
    assert rows.min() < len(evaluation.sample.rows)
    plain = Evaluation(circuit, evaluation.task, evaluation.sample, evaluation.experiment.but())
    effects, gaps = plain.measure(masks) - plain.empty, plain.full - plain.empty
    expected = [own[:n].sum() / gaps[:n].sum() for own, n in zip(effects, rows, strict=True)]
    assert_close(found[:, 0], torch.stack(expected))


def test_a_count_of_rows_that_is_asked_for_is_used_by_every_figure(circuit):
    asked, settled = (evaluate_circuit(circuit, num_examples=n) for n in (100, None))
    assert set(asked.baseline_comparison["random_rows"] + asked.curve["signed"]["rows"]) == {100}
    assert min(settled.baseline_comparison["random_rows"]) == 16
    low, high = settled.intervals["cpr"]
    assert low - 0.02 < asked.cpr < high + 0.02


class Drawn(Measurements):
    """Stands in for a model, with a skewed effect under each mask."""

    def __init__(self, experiment, means, seed):
        super().__init__(experiment, block_ends(len(experiment.examples)))
        torch.manual_seed(seed)
        self.gaps = 1 + torch.rand(len(experiment.examples))
        noise = torch.empty(len(means), len(self.gaps)).exponential_() - 1
        self.effects = self.gaps * (means[:, None] + 0.15 * noise)

    def unmasked(self, name):
        return self.gaps * (name == "clean")

    def masked(self, masks, intervention, rows, stage):
        return self.effects[masks[:, 0], :rows]


def simulated(evaluation, means, seed, **keys):
    drawn = attrs.evolve(evaluation, measured=Drawn(evaluation.experiment, means, seed))
    return drawn.rough_faithfulness(torch.arange(len(means))[:, None], **keys)


def test_intervals_and_the_test_against_random_keep_their_error_rates(circuit, monkeypatch):
    monkeypatch.setattr("circuitkit.workflow.uncertainty.RESAMPLES", 400)
    evaluation = Workbench.for_circuit(circuit).evaluation(circuit, num_examples=128)
    found, rows = simulated(evaluation, torch.full((1000,), 0.5), 0)
    assert rows.float().mean() < 40
    assert sum(e.low <= 0.5 <= e.high for e in map(Estimate.of, found)) > 935

    wins = 0
    for seed in range(200):  # the circuit is one more draw
        means = torch.rand(21, generator=torch.Generator().manual_seed(seed))
        found, _ = simulated(evaluation, means, seed, is_open=still_in_the_race)
        wins += int((1 - found[:, 0]).abs().argmin() == 0)
    assert 2 <= wins <= 16
