"""Where the time goes: spans of work, their totals, and the advice that follows from those."""
