"""What every pass stands on: node helpers, index algebra, facts and the rewriter."""
