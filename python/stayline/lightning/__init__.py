"""Fault tolerance for Lightning's Trainer. Importing this registers the strategy "stayline"."""

from stayline.lightning._api import pl
from stayline.lightning._strategy import StaylineStrategy

__all__ = ["StaylineStrategy"]

StaylineStrategy.register_strategies(pl.strategies.StrategyRegistry)
