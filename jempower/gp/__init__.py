"""Dynamics learned from logged transitions, by Gaussian processes."""

from jempower.gp.files import load
from jempower.gp.fitting import fit
from jempower.gp.logs import read_log
from jempower.gp.model import LearnedModel

__all__ = ["LearnedModel", "fit", "load", "read_log"]
