"""Where memory goes: the plan, the ledgers that measure it, and the report that compares them."""
