"""The jobs that users ask for: discover, evaluate, apply and export. `Workbench` runs them all."""
