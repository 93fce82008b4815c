"""A fallback says so once."""

import logging
from typing import Any

from transformers import Trainer

logger = logging.getLogger(__name__)


class NoticesMixin(Trainer):
    """Logs each message once for each trainer, from the main process."""

    def __init__(self, **arguments: Any) -> None:
        self._said: set[str] = set()
        super().__init__(**arguments)

    def warning_once(self, message: str, in_any_process: bool = False) -> None:
        if message not in self._said and (in_any_process or self.is_world_process_zero()):
            self._said.add(message)
            logger.warning(message)
