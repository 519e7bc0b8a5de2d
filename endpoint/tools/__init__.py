"""Tool calls, whatever protocol asked for them: the prompt, the grammar and the reading of the reply."""

from endpoint.tools.plan import ToolPlan, ToolUse

__all__ = ["ToolPlan", "ToolUse"]
