"""The built-in corruption strategies.

`corrupt` gives a row its corrupted prompt. `vary` changes both of a row's prompts alike, for the
robustness pillar.
"""

from circuitkit_tasks.corruptions.distractor import DistractorInjectionCorruption
from circuitkit_tasks.corruptions.entity_swap import EntitySwapCorruption
from circuitkit_tasks.corruptions.paraphrase import ParaphraseCorruption
from circuitkit_tasks.corruptions.resample import ResampleCorruption
from circuitkit_tasks.corruptions.role_swap import RoleSwapCorruption
from circuitkit_tasks.corruptions.token_swap import TokenSwapCorruption

__all__ = [
    "DistractorInjectionCorruption",
    "EntitySwapCorruption",
    "ParaphraseCorruption",
    "ResampleCorruption",
    "RoleSwapCorruption",
    "TokenSwapCorruption",
]
