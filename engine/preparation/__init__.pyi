from .job import Report as Report
from .job import prepare as prepare
from .recipe import Recipe as Recipe
