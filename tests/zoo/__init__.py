"""Small networks in the shapes and coding styles of public projects.

The code is this project's own. Each network's docstring names the file that it follows.
`python -m tests.zoo` prints how much of each is fused.
"""

from tests.zoo import control, fields, gated, others, pointwise
from tests.zoo.cases import ZOO

__all__ = ["ZOO", "control", "fields", "gated", "others", "pointwise"]
