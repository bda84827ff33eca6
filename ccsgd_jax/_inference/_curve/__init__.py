"""Curves through points with error bars."""

from ccsgd_jax._inference._curve._curve_fit import curve_fit
