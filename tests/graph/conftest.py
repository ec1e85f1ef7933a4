import pytest

from fusedmlp.execution.reference import Reference
from fusedmlp.graph import backend


@pytest.fixture
def chains(monkeypatch):
    """Each chain that a compiled graph hands to dispatch, as "5-16-3", in the order of calls."""

    class Calls(list):
        def __init__(self):
            self.layers = []  # of each

    calls = Calls()

    class Site(backend.Site):
        def run(self, x, parameters):
            weights = Reference(self.chain.layers).weights(parameters)
            calls.append("-".join(map(str, [x.shape[-1], *map(len, weights)])))
            calls.layers.append(self.chain.layers)
            return super().run(x, parameters)

    def noting_errors(*arguments, **options):
        try:
            return rewrite(*arguments, **options)
        except Exception as error:  # `compile` would run the function in eager, and say nothing
            errors.append(error)
            raise

    rewrite, errors = backend.rewrite, []
    monkeypatch.setattr(backend, "Site", Site)
    monkeypatch.setattr(backend, "rewrite", noting_errors)
    yield calls
    assert not errors
