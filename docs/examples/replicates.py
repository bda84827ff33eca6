"""A logistic regression on blood pressure that was read twice, or for many people once."""

import numpy as np
import pandas as pd

import ccsgd_jax as ccsgd

rng, n = np.random.default_rng(0), 8000
age = rng.uniform(35, 70, n).round()
pressure = rng.normal(100 + 0.6 * age, 12)  # The long-run level, which is never seen.
smoker = rng.random(n) < 0.3
log_odds = -11 + 0.06 * pressure + 0.03 * age + 0.6 * smoker
visits = pd.DataFrame(
    {
        "event": rng.logistic(size=n) < log_odds,
        "age": age,
        "smoker": np.where(smoker, "yes", "no"),
        "first": rng.normal(pressure, 10),
        "second": np.where(rng.random(n) < 0.4, rng.normal(pressure, 10), np.nan),
    }
)

# "pressure" is not a column: omega defines it as the mean of each row's readings.
result = ccsgd.glm(
    "event ~ pressure + age + smoker",
    visits,
    family="binomial",
    omega={"pressure": ["first", "second"]},
)
print(result.summary())
print("\nThe true coefficients are -11, 0.06, 0.03 and 0.6.\n")

print("Risk for a smoker of 55, by long-run pressure:")
patients = pd.DataFrame({"pressure": [120, 140, 160], "age": 55, "smoker": "yes"})
print(result.predict(patients.set_index(patients.pressure), level=0.95).round(3))
