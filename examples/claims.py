"""Claim counts with exposure, and then costs, on a simulated motor portfolio.

Run it from any directory, and then `regtrack ui`.
"""

import numpy as np
import pandas as pd

import regtrack as rt


def simulate_portfolio(row_count=20_000):
    """The young and the old claim more, as do powerful cars, cities and some brokers."""
    rng = np.random.default_rng(0)
    area = rng.choice(["city", "rural", "town"], row_count, p=[0.3, 0.25, 0.45])
    broker = rng.integers(60, size=row_count)
    age = rng.integers(18, 86, row_count)
    power = rng.lognormal(4.4, 0.3, row_count).round()
    years = np.minimum(rng.uniform(0.05, 1.6, row_count), 1).round(2)
    risk = 1.1 * np.exp((18 - age) / 7) + 0.5 * (age / 85) ** 6 + 0.5 * np.log(power / 80)
    risk += 0.35 * (area == "city") - 0.25 * (area == "rural") + rng.normal(0, 0.2, 60)[broker]
    claim_count = rng.poisson(0.2 * years * np.exp(risk))
    cost = rng.gamma(1.2 * claim_count, 1500 * (power / 80) ** 0.7).round()
    columns = {"age": age, "power": power, "area": area, "broker": broker, "years": years}
    return pd.DataFrame(columns | {"n": claim_count, "cost": cost})


policies = simulate_portfolio()
terms = "s(age) + log(power) + area + (1 | broker) + offset(log(years))"

counts = rt.run(policies, f"n ~ {terms}", family="poisson", cv=5, experiment="claims")
print(counts, counts.models["gam"].summary(), sep="\n\n")

# A log response is the usual mistake with costs. It is here to show the check that catches it.
models = {
    "glm": rt.GLM("cost ~ ns(age, df = 4) + log(power) + area + offset(log(years))"),
    "gam": rt.GAM(),
    "logged": rt.OLS("log1p(cost) ~ ns(age, df = 4) + log(power) + area + years"),
}
costs = rt.run(
    policies, f"cost ~ {terms}", family="tweedie", models=models, cv=5, experiment="claims"
)
print(costs, *costs.checks, sep="\n\n")
