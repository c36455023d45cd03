"""The kinds of torch functions that the loss tracer tells apart, by name without leading and trailing underscores."""

from accel_trainer.optimization.weight_mixing import words

CASTS = words("to float double half bfloat16 long int bool type type_as contiguous clone detach cpu cuda as_tensor")
REARRANGING = words("view reshape flatten ravel squeeze unsqueeze transpose permute t pad cat concat getitem")
KEEPS_ONE_NUMBER = CASTS | words("view reshape flatten squeeze unsqueeze getitem nan_to_num mean sum")
PRODUCTS = words("mul rmul imul multiply")
DIVISIONS = words("div truediv itruediv idiv divide true_divide")
NONLINEAR = words("sqrt rsqrt log log2 log10 log1p exp pow square reciprocal rtruediv rdiv sigmoid tanh")
SELECTING = words("masked_select nonzero argwhere unique")
PAIRING = words("matmul mm einsum cdist linear inner cosine_similarity")
READS = words("item int float index tolist numpy array")
COMPARISONS = words("gt ge lt le eq ne")
SHAPE_ONLY = words("zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor")
