"""Waiting for the Prefect server, which drops steps' events if it falls behind or stops too early."""

import threading
import time

import httpx
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from rexflow.evaluation.context import RunContext
from rexflow.prefect_support.compat import drop_unsent_events
from rexflow.utils.text import counted

# A step is three or four events, and the server queues at most 10,000.
_MOST_STEPS_AHEAD = 1000
_PATIENCE_SECONDS = 30.0
_ENDED = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}}


class EventBackpressure:
    """Holds a flow back until the server has its steps, unless it is away or stuck. Made inside the flow."""

    def __init__(self, context: RunContext) -> None:
        flow_context = FlowRunContext.get()
        assert flow_context and flow_context.flow_run
        self._context = context
        self._flow_run = {"id": {"any_": [str(flow_context.flow_run.id)]}}
        self._accounted_for = 0
        self._lost = 0
        self._lock = threading.Lock()

    def keep_pace(self) -> None:
        """Wait if the server is far behind, which only a flood of very short steps brings about."""
        with self._lock:
            steps = len(self._context.steps)
            if steps - self._accounted_for > _MOST_STEPS_AHEAD:
                goal = steps - self._lost - _MOST_STEPS_AHEAD * 3 // 4
                recorded = self._wait_for(goal, {}, absence_seconds=0)
                self._lost = steps - recorded if recorded < goal else self._lost
                self._accounted_for = recorded + self._lost

    def finish(self) -> None:
        """Wait until the server has every step."""
        steps = len(self._context.steps)
        recorded = self._wait_for(steps, _ENDED, absence_seconds=_PATIENCE_SECONDS)
        if recorded < steps:
            lacking = counted(steps - recorded, "step")
            self._context.progress.note(f"The Prefect server may lack {lacking}. The store has every result.")
            drop_unsent_events()

    def _wait_for(self, goal: int, which: object, absence_seconds: float) -> int:
        """The last count that the server gave, which is below the goal if it has stopped counting up."""
        query = {"flow_runs": self._flow_run, "task_runs": which}
        recorded, moved_at = 0, time.monotonic()
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), get_client(sync_client=True) as client:
            while True:
                try:
                    count = client.request("POST", "/task_runs/count", json=query).json()
                    patience = _PATIENCE_SECONDS
                except httpx.HTTPError:
                    count, patience = recorded, absence_seconds
                if count > recorded:
                    recorded, moved_at = count, time.monotonic()
                if recorded >= goal or time.monotonic() - moved_at >= patience:
                    return recorded
                time.sleep(0.05)
