"""How good a fit is."""

import equinox as eqx
import numpy as np

from jempower.numerics.pytrees import AnyArray

LEAST_COVERAGE = 0.8


class Report(eqx.Module):
    """Scores for each dimension of the state, in its units.

    The rows are cut into five contiguous blocks, and each is predicted from the other four, with
    the hyperparameters of the whole fit.

    Attributes:
        rmse: The root mean square error of one step.
        change_std: The deviation of the steps themselves: the error of predicting nothing.
        coverage: The share of steps inside their 95% interval. Far below 0.95, the model is too
            sure of itself.
        noise_std: The noise in one step that the fit does not explain.
        converged: Whether the search for the hyperparameters converged.
        odd_rows: How many rows were left out, since they follow other dynamics than the rest.
    """

    rmse: AnyArray
    change_std: AnyArray
    coverage: AnyArray
    noise_std: AnyArray
    converged: AnyArray
    odd_rows: AnyArray
    names: tuple[str, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        lines = [f"{'':{width}}  held-out error  size of change  95% coverage     noise  converged"]
        for k, name in enumerate(self.names):
            lines.append(
                f"{name:{width}}  {self.rmse[k]:14.3g}  {self.change_std[k]:14.3g}  "
                f"{self.coverage[k]:12.0%}  {self.noise_std[k]:8.3g}  "
                f"{'yes' if self.converged[k] else 'no':>9}"
            )
        return "\n".join(lines + [f"odd rows, left out: {self.odd_rows}"] * bool(self.odd_rows))

    def remarks(self) -> list[str]:
        """A sentence for each reason to distrust the model."""
        faults = {
            "the fit of {} did not converge": ~self.converged,
            "the model is too sure of {}: under 80% of held-out steps lie in their 95% intervals. "
            "Look for jumps, hidden state, or angles that were not named": (
                self.coverage < LEAST_COVERAGE
            ),
            "the model predicts held-out changes of {} hardly better than their mean does": (
                (self.rmse > 0.8 * self.change_std) & (self.change_std > 0.5 * self.noise_std)
            ),
        }
        names = np.array(self.names)
        found = [text.format(", ".join(names[bad])) for text, bad in faults.items() if bad.any()]
        return found + bool(self.odd_rows) * [
            f"the fit leaves out {self.odd_rows} of the rows, which follow other dynamics than the "
            "rest, as at a contact or a glitch. States that lead to them are marked thin"
        ]
