"""The commands that check, plan and run workflows."""
