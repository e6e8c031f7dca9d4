"""Gated delta net over a draft tree, without a recurrent state for each node.

`write_ancestors` runs once a step. In each layer, `convolve` and `verify` read the states from
before the step and keep a few small `Factors` for each node. Once a path is accepted, `commit`
advances the states of all layers from those factors.

Shapes add H key heads of K channels, HV value heads of DV channels, C = 2 H K + HV DV convolved
channels, and T convolution taps.
"""
