"""The mathematics: tensors in, tensors out.

W is m × n, x its input, y = Wx without the bias, and g the gradient at y.
R = E[xxᵀ] is the input metric, C = E[ggᵀ] the output metric, G = E[g_label xᵀ] the loss gradient.
"""
