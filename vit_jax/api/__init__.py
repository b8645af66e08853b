"""The verbs: train, plan, load, evaluate, export and soup. They serve every task alike."""
