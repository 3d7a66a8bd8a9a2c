"""Brings what earlier releases stored up to date. Only entry points import this package."""

from jaxquant._legacy import fields as fields
from jaxquant._legacy import pickles as pickles
