"""How models write reasoning and tool calls: as data, and the few readers that follow it."""
