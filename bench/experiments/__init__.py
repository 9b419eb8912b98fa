"""The experiments of Khandelwal et al. (2021), on whatever model and corpora are at hand."""
