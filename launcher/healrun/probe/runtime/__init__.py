"""What every hook needs: ways into the script, the plan, and the channel to the supervisor."""
