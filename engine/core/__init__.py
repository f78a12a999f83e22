"""What every kind of app shares: settings, the policy API and the ledger."""
