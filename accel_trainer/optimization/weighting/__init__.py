"""The weight of each micro-batch's loss, and the start-up check that finds it.

`loss_weighting` calls the loss functions. At first, `tracing` watches a call: `arithmetic` follows the numbers
that make up the loss, and `mixing` which sample each element comes from. `findings` reads the result, `probe` compares
gradients where the loss is the model's own, and `check` gives the verdict, which usually names one of the `rules`.
"""
