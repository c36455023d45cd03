"""Ending a job in which no process makes progress, with a report that names the one that stalled.

Each training process counts its progress (`progress`). A monitor beside it (`monitor`) follows the counters, and
exchanges its status with the other ranks' monitors through files in the run's folder (`peers`). `report` works out
who is waiting for whom. `Watchdog` starts and stops the monitor. Nothing here imports torch.
"""

from accel_trainer.watchdog.context import Watchdog
from accel_trainer.watchdog.progress import activity, heartbeat

__all__ = ["Watchdog", "activity", "heartbeat"]
