def explained_variance(acts, reconstructed):
    """Of [rows, d_model]. A constant offset counts as error."""
    return 1 - ((acts - reconstructed).square().sum() / (acts - acts.mean(0)).square().sum()).item()
