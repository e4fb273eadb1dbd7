"""The `circuitkit` command. Commands import torch only once their input has been checked."""
